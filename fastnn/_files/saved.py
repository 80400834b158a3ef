"""Whatever is saved or pickled is a plain description with a version, and `restore` turns it back."""

import importlib
from collections.abc import Mapping
from typing import Any, ClassVar

from .migration import from_version_1, from_version_2

VERSION = 3
# Where each kind of thing is defined today. A description names only the kind.
HOMES = {
    "Sequential": "fastnn.model",
    "Predictor": "fastnn._predictor",
    "Trainer": "fastnn.trainer",
    **dict.fromkeys(["MLPClassifier", "MLPRegressor"], "fastnn.estimators"),
    **dict.fromkeys(["TabularClassifier", "TabularRegressor"], "fastnn.tabular"),
    "Ensemble": "fastnn.selection.ensemble",
    **dict.fromkeys(["CrossValidation", "Candidate", "Search"], "fastnn.selection.results"),
}


def check_version(version: Any) -> None:
    if type(version) is not int or not 1 <= version <= VERSION:
        advice = "; upgrade fastnn" if isinstance(version, int) and version > VERSION else ""
        age = "a newer" if advice else "an unknown"
        raise ValueError(f"it has {age} format, version {version!r:.20}, and this fastnn reads {VERSION}{advice}")


def upgraded(kind: str, description: Mapping[str, Any]) -> Mapping[str, Any]:
    if "kind" not in description or "version" not in description:
        return from_version_1(kind, dict(description))
    check_version(description["version"])
    return from_version_2(kind, dict(description)) if description["version"] == 2 else description


class Saved:
    _kind: ClassVar[str]

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.__module__.startswith("fastnn.") and cls.__name__ in HOMES:
            cls._kind = cls.__name__

    def _describe(self) -> dict[str, Any]:
        return dict(vars(self))

    def _restore(self, description: Mapping[str, Any]) -> None:
        vars(self).update({name: value for name, value in description.items() if name not in ("kind", "version")})

    def __getstate__(self) -> dict[str, Any]:
        return {"version": VERSION, "kind": self._kind, **self._describe()}

    def __setstate__(self, description: Mapping[str, Any]) -> None:
        self._restore(upgraded(self._kind, description))

    def __reduce__(self) -> tuple[Any, ...]:
        own_subclass = type(self).__module__.partition(".")[0] != "fastnn"
        return restore, (self.__getstate__(), type(self) if own_subclass else None)


def restore(description: Mapping[str, Any], subclass: Any = None) -> Any:
    """Pickles name this function as `fastnn._restore`, so that name and these arguments stay."""
    if subclass is None:
        check_version(description["version"])
        subclass = getattr(importlib.import_module(HOMES[description["kind"]]), description["kind"])
    thing = subclass.__new__(subclass)
    thing.__setstate__(description)
    return thing


restore.__module__, restore.__qualname__ = "fastnn", "_restore"
