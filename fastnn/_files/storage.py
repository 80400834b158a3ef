"""Files: safetensors, with a description in JSON among its metadata. docs/saving.md has the format."""

import contextlib
import dataclasses
import json
import os
import secrets
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import safetensors.numpy

from .. import activations, functions, layers, losses, optimizers, scalers, schedules
from .saved import Saved, check_version

PathLike: TypeAlias = str | os.PathLike[str]

# Loading makes these and nothing else, each through its own checks.
DESCRIPTIONS = {
    name: kind
    for module in (activations, functions, layers, losses, optimizers, scalers, schedules)
    for name, kind in vars(module).items()
    if isinstance(kind, type)
    and dataclasses.is_dataclass(kind)
    and name not in ("Optimizer", "_ByDeviation")
    and kind.__module__ == module.__name__
}


def write(path: PathLike, state: Mapping[str, Any]) -> None:
    tensors: dict[str, np.ndarray] = {}
    description = json.dumps(_encoded(state, "", tensors), allow_nan=False)
    metadata = {"fastnn": description, "crc32": _checksum(description, tensors)}
    replace_file(path, safetensors.numpy.save(tensors, metadata))


@contextlib.contextmanager
def reading(path: PathLike) -> Iterator[dict[str, Any]]:
    """Gives the file's state. Whatever is then found wrong with it becomes a `ValueError` that names the file."""
    name = os.path.expanduser(path)
    if Path(name).exists() and not Path(name).is_file():
        raise ValueError(f"cannot load {name!r}: it is not a file")
    try:
        with safetensors.safe_open(name, "numpy") as file:
            metadata = file.metadata() or {}
            if "fastnn" not in metadata:
                raise ValueError("it is a safetensors file, but fastnn did not write it")
            tree = json.loads(metadata["fastnn"])
            check_version(tree["version"])
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118 (it is no mapping)
        yield _decoded(tree, tensors)
        # Last, so that a cause that can be named is.
        if metadata.get("crc32") != _checksum(metadata["fastnn"], tensors):
            raise ValueError("it is damaged: its contents do not match their checksum")
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"cannot load {name!r}: it is truncated, damaged or not a safetensors file ({error})"
        ) from None
    except (json.JSONDecodeError, TypeError, LookupError, AttributeError, RecursionError, OverflowError) as error:
        raise ValueError(f"cannot load {name!r}: its description is damaged or inconsistent ({error!r:.200})") from None
    except ValueError as error:
        raise ValueError(f"cannot load {name!r}: {error!s:.400}") from None


def writable(path: PathLike) -> Path:
    target = Path(path).expanduser().resolve()  # through a link, not over it
    if target.exists() and not target.is_file():
        raise ValueError(f"cannot save to {os.fspath(path)!r}: it is not a file")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot save to {os.fspath(path)!r}: its folder does not exist")
    if not os.access(target.parent, os.W_OK):
        raise PermissionError(f"cannot save to {os.fspath(path)!r}: its folder cannot be written")
    return target


def check_savable(value: Any) -> None:
    _encoded(value, "", {})


def replace_file(path: PathLike, content: bytes) -> None:
    """Whatever happens, the path holds either all of the earlier file or all of the new one."""
    target = writable(path)
    draft = target.with_name(f".fastnn-{secrets.token_hex(8)}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():
                shutil.copymode(target, draft)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def _checksum(description: str, tensors: Mapping[str, np.ndarray]) -> str:
    total = zlib.crc32(description.encode())
    for name in sorted(tensors):
        total = zlib.crc32(tensors[name].data, total)
    return f"{total:08x}"


def _encoded(value: Any, place: str, tensors: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray):
        tensors[place[1:]] = value
        return {"tensor": place[1:]}
    if isinstance(value, Saved):
        return _encoded(value.__getstate__(), place, tensors)
    if isinstance(value, Mapping):
        return {key: _encoded(item, f"{place}/{key}", tensors) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encoded(item, f"{place}/{index}", tensors) for index, item in enumerate(value)]
    if DESCRIPTIONS.get(type(value).__name__) is type(value):
        return {"type": type(value).__name__} | _encoded(vars(value), place, tensors)
    if value is None or isinstance(value, str | int | float):
        return value
    raise ValueError(f"{value!r} cannot be saved, because a file holds no code; use fastnn's own layers and schedules")


def _decoded(tree: Any, tensors: Mapping[str, np.ndarray]) -> Any:
    if isinstance(tree, list):
        return [_decoded(item, tensors) for item in tree]
    if not isinstance(tree, dict):
        return tree
    if "tensor" in tree:
        return tensors[tree["tensor"]]
    fields = {key: _decoded(item, tensors) for key, item in tree.items() if key != "type"}
    return DESCRIPTIONS[tree["type"]](**fields) if "type" in tree else fields
