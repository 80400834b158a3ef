"""A table with text, gaps and dates, as its user holds it. A column is read only when it is asked for."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from .device import is_on_device, to_host
from .sparse import is_sparse
from .tables import column_names, is_frame
from .values import Kind, in_seconds, is_nested


class Numbers(NamedTuple):
    values: np.ndarray  # of any real dtype, with NaN for gaps
    kind: Kind = Kind.NUMBER


class Coded(NamedTuple):
    """Row i holds `values[codes[i]]`."""

    codes: np.ndarray
    values: list[Any]
    is_categorical: bool = False  # so its numbers are levels


class RawTable:
    """`names` is None where columns are known by position."""

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        names: tuple[str, ...] | None,
        read: Callable[[int], Numbers | Coded],
        listed: Callable[[], Any],
    ) -> None:
        if not shape[0]:
            raise ValueError(f"{name} has no rows")
        if len(shape) != 2:
            advice = "reshape(-1, 1) makes one column, and reshape(1, -1) one row"
            raise ValueError(f"{name} must have two dimensions, (rows, columns), but has shape {shape}; {advice}")
        if not shape[1]:
            raise ValueError(f"{name} has no columns")
        if names and len(set(names)) < len(names):
            raise ValueError(f"{name} has more than one column named {Counter(names).most_common(1)[0][0]!r}")
        self.name, self.shape, self.names, self._read, self.rows = name, shape, names, read, listed
        self._coded: dict[int, Coded] = {}

    def column(self, index: int) -> Numbers | Coded:
        """Numbers are not kept, since they may be a copy, and are quick to read again."""
        column = self._coded.get(index) or self._read(index)
        if isinstance(column, Coded):
            self._coded[index] = column
        return column

    def label(self, index: int) -> str:
        """How an error names a column."""
        return f"column {self.names[index] if self.names else index!r} of {self.name}"

    @contextlib.contextmanager
    def naming(self, index: int) -> Iterator[None]:
        """Whoever reads a value raises a TypeError that ends a sentence, which this begins with the column."""
        try:
            yield
        except TypeError as error:
            raise ValueError(f"{self.label(index)} {error}") from None


def raw_table(X: Any, name: str) -> RawTable:
    if isinstance(X, RawTable):
        return X
    if is_sparse(X):
        raise TypeError(f"{name} is sparse, which Encode does not take; pass {name}.toarray()")
    if isinstance(X, Mapping):
        return _from_mapping(name, X)
    if isinstance(X, list | tuple) and X:
        kind = type(X[0])
        if to_dict := getattr(kind, "_asdict", getattr(kind, "to_dict", None)):  # named tuples, or pandas' series
            X = [to_dict(row) if type(row) is kind else row for row in X]
        if isinstance(X[0], Mapping):
            return _from_records(name, X)
    if is_frame(X) and (names := column_names(X)) is not None:
        from .frames import raw_frame  # which imports Narwhals

        return raw_frame(X, name, names)
    return _from_array(name, X)


def _from_mapping(name: str, X: Mapping[Any, Any]) -> RawTable:
    """Columns, or the values of one row."""
    values = list(X.values())
    if values and all(isinstance(value, Mapping) for value in values):
        advice = "pass a frame or a list of rows"
        raise ValueError(f"{name} is a dict of dicts, which could be by rows or by columns; {advice}")
    if values and all(is_nested(type(value)) for value in values):
        return _from_columns(name, X)
    return RawTable(name, (1, len(X)), tuple(map(str, X)), lambda index: from_values([values[index]]), lambda: [values])


def _from_records(name: str, rows: Any) -> RawTable:
    if not all(isinstance(row, Mapping) for row in rows):
        raise TypeError(f"{name} mixes dicts with other rows")
    keys = dict.fromkeys(key for row in rows for key in row)
    return _from_columns(name, {key: [row.get(key) for row in rows] for key in keys})


def _from_array(name: str, X: Any) -> RawTable:
    if isinstance(X, list | tuple):
        array: Any = np.array(X, object)  # or NumPy would turn the numbers beside some text into text
        if array.ndim == 1 and len(array) and is_nested(type(array[0])):
            raise ValueError(f"{name} has rows of unequal lengths")
    elif np.ma.is_masked(X):
        array = np.array(X.tolist(), object)
    else:
        array = to_host(X) if is_on_device(X) else np.asarray(X)
    if not array.ndim:
        raise TypeError(f"{name} must be a data frame, an array or a list of dicts, not {type(X).__name__}")
    if array.dtype.names:
        return _from_columns(name, {field: array[field] for field in array.dtype.names})
    rows = array.view if array.dtype.kind in "mM" else array.tolist  # a list would hold nanoseconds as numbers
    return RawTable(name, array.shape, None, _reader(array.T), rows)


def _from_columns(name: str, columns: Mapping[Any, Any]) -> RawTable:
    values = [x.to_pylist() if hasattr(x, "to_pylist") else x for x in columns.values()]
    lengths = set(map(len, values)) or {1}
    if len(lengths) > 1:
        raise ValueError(f"{name} has columns of unequal lengths")
    names = tuple(map(str, columns))
    return RawTable(name, (*lengths, len(values)), names, _reader(values), lambda: list(zip(*values, strict=True)))


def _reader(columns: Any) -> Callable[[int], Numbers | Coded]:
    return lambda index: from_values(columns[index])


def from_values(values: Any) -> Numbers | Coded:
    if isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype.kind in "biufmM":
        return Numbers(*in_seconds(values)) if values.dtype.kind in "mM" else Numbers(values)
    values = values.tolist() if isinstance(values, np.ndarray) else list(values)
    kinds = set(map(type, values))
    if kinds <= {float, bool, type(None)}:
        return Numbers(np.array(values, np.float64))
    if any(map(is_nested, kinds)):  # which whoever reads it refuses
        return Coded(np.arange(len(values)), values)
    numbers = dict[Any, int]()
    codes = np.array([numbers.setdefault(value, len(numbers)) for value in values])
    return Coded(codes, list(numbers))
