"""Data frames and series as arrays. Narwhals says what each column holds, whichever library it is from.

Wrapping a frame takes longer than predicting a row, so one whose columns are all plain numbers is
converted whole by its own library.
"""

import functools
from collections.abc import Callable
from typing import Any

import narwhals as nw
import numpy as np
from narwhals.dependencies import get_pandas, get_polars, get_pyarrow

from .raw import Coded, Numbers, RawTable, from_values
from .tables import BLOCK_BYTES, SMALL_BYTES, cell, check_range, from_objects

_PLAIN: set[Any] = set()  # the Polars and Arrow types that Narwhals has called plain numbers


def numeric_frame(frame: Any, name: str) -> np.ndarray:
    """The frame as finite floats, of the type that scikit-learn would choose, so that it need not copy them."""
    array = frame_array(frame, name, floats=True)
    return check_range(frame, array if array.dtype == np.float32 else array.astype(np.float64, copy=False), name)


def as_table(values: Any) -> Any:
    """Arrow's record batches and arrays, which Narwhals refuses, in the forms that it takes. Nothing is copied."""
    if (arrow := get_pyarrow()) and isinstance(values, (arrow.RecordBatch, arrow.Array)):
        return arrow.chunked_array([values]) if isinstance(values, arrow.Array) else arrow.Table.from_batches([values])
    return values.to_native() if type(values) in (nw.DataFrame, nw.Series) else values


def frame_names(values: Any) -> tuple[str, ...] | None:
    if _is(values, get_pandas(), "DataFrame"):
        return tuple(map(str, values.columns.tolist()))
    if _is(values, get_polars(), "DataFrame"):
        return tuple(values.columns)
    if _is(values := as_table(values), get_pyarrow(), "Table"):
        return tuple(values.schema.names)
    frame = nw.from_native(values, pass_through=True)
    return tuple(map(str, frame.columns)) if isinstance(frame, nw.DataFrame) else None


def frame_array(values: Any, name: str, *, floats: bool = False) -> np.ndarray:
    """A view if the library can give one, and otherwise one copy. A missing value is refused, or becomes NaN."""
    native, types = as_table(values), None
    if _is(native, get_pandas(), "DataFrame"):
        if (own := set(native.dtypes.tolist())) and all(dtype.kind in "biuf" for dtype in own):
            return _from_pandas(native, own, floats)
        native = native.copy(deep=False)
        native.columns = range(native.shape[1])  # Narwhals refuses repeated names
    elif _is(native, get_pandas(), "Series") and isinstance(native.dtype, np.dtype) and native.dtype.kind in "biuf":
        return native.to_numpy()
    elif _is(native, get_polars(), "DataFrame"):
        if _PLAIN.issuperset(types := native.dtypes):
            array = native.to_numpy(order="c" if 8 * native.height * len(types) <= SMALL_BYTES else "fortran")
            if array.dtype != object:  # as booleans with a null are
                return array
    elif _is(native, get_pyarrow(), "Table"):
        if _PLAIN.issuperset(types := native.schema.types) and (array := np.asarray(native)).dtype != object:
            return array
        native = native.rename_columns(list(map(str, range(len(types)))))

    frame = nw.from_native(native, allow_series=True, pass_through=True)
    if isinstance(frame, nw.Series):
        return _column(frame, lambda row: cell(name, (row,)))
    if isinstance(frame, nw.LazyFrame):
        raise TypeError(f"{name} is a lazy frame; compute it first, as Polars' {name}.collect() does")
    if not isinstance(frame, nw.DataFrame):
        return np.asarray(native)  # such as a pandas index
    if types and not _PLAIN.issuperset(types) and all(map(_is_plain, frame.schema.dtypes())):
        _PLAIN.update(types)
        return frame_array(values, name)
    array = np.empty(frame.shape, order="C" if 8 * len(frame) * frame.shape[1] <= SMALL_BYTES else "F")
    for index, column in enumerate(frame.iter_columns()):
        array[:, index] = _column(column, lambda row, index=index: cell(name, (row, index), values))
    return array


def _is(values: Any, library: Any, kind: str) -> bool:
    return library is not None and isinstance(values, getattr(library, kind))


def _is_plain(dtype: Any) -> bool:
    """Whether NumPy has the same type."""
    return dtype == nw.Boolean or (dtype.is_numeric() and dtype not in (nw.Decimal, nw.Int128, nw.UInt128))


def _from_pandas(frame: Any, types: set[Any], floats: bool) -> np.ndarray:
    """Told no type, pandas would box each value of a frame that has booleans or nullable columns."""
    dtype = np.result_type(*(each if isinstance(each, np.dtype) else np.float64 for each in types))
    dtype = np.dtype(np.float64) if floats and dtype != np.float32 else dtype
    if len(types) == 1 and dtype in types:
        return frame.to_numpy()
    options = {"dtype": dtype, "na_value": np.nan} if dtype.kind == "f" else {"dtype": dtype}
    if not BLOCK_BYTES < frame.size * dtype.itemsize <= SMALL_BYTES:
        return frame.to_numpy(**options)
    # By rows, a part at a time, since training would copy a table of this size again to make its rows contiguous.
    array, rows = np.empty(frame.shape, dtype), -(-len(frame) // 8)
    for start in range(0, len(frame), rows):
        array[start : start + rows] = frame.iloc[start : start + rows].to_numpy(**options)
    return array


def _column(column: nw.Series[Any], where: Callable[..., str]) -> np.ndarray:
    """`where(row)` is how an error names a value."""
    if column.null_count():
        missing = column.is_null().arg_true()[0]
        raise ValueError(f"{where(missing)} is NaN or a missing value; fill it or drop its row")
    dtype = column.dtype
    column = column.head(1) if dtype.is_temporal() else column  # one is enough to refuse
    in_numpy = not (dtype.is_temporal() or dtype.is_nested() or dtype in (nw.Int128, nw.UInt128))
    if in_numpy and (array := column.to_numpy()).dtype.kind in "biuf":
        return array
    return from_objects(np.fromiter(column.to_list(), object), lambda index: where(*index))


def first_null(values: Any) -> int | None:
    """Of a series or a frame's first column."""
    column = nw.from_native(as_table(values), allow_series=True, pass_through=True)
    column = column[:, 0] if isinstance(column, nw.DataFrame) and column.shape[1] else column
    return column.is_null().arg_true()[0] if isinstance(column, nw.Series) and column.null_count() else None


def raw_frame(values: Any, name: str, names: tuple[str, ...]) -> RawTable:
    """pandas is read directly, since Narwhals would take longer over its columns than a small fit does."""
    if _is(values, get_pandas(), "DataFrame"):
        return RawTable(
            name,
            values.shape,
            names,
            functools.partial(_pandas_column, values),
            lambda: values.to_numpy(object).tolist(),
        )
    native = as_table(values)
    frame = functools.cache(lambda: nw.from_native(native, eager_only=True))  # once repeated names are refused
    return RawTable(name, native.shape, names, lambda index: _raw_column(frame()[:, index]), lambda: frame().rows())


def _pandas_column(frame: Any, index: int) -> Numbers | Coded:
    series = frame[frame.columns[index]]
    dtype = series.dtype
    if isinstance(dtype, np.dtype) and dtype.kind in "biufmM":
        return from_values(series.to_numpy())
    if dtype.kind in "biuf":
        return Numbers(series.to_numpy(np.float64, na_value=np.nan))
    if _is(dtype, get_pandas(), "DatetimeTZDtype"):
        return from_values(series.dt.tz_convert(None).to_numpy())
    try:
        codes, distinct = get_pandas().factorize(
            series.to_numpy() if dtype.kind == "O" and isinstance(dtype, np.dtype) else series.array
        )
    except (TypeError, NotImplementedError):  # nested values, which are refused by name later
        return from_values(series.tolist())
    return Coded(codes + 1, [None, *distinct.tolist()], dtype.name.startswith(("category", "dictionary")))


def _raw_column(column: nw.Series[Any]) -> Numbers | Coded:
    dtype = column.dtype
    if dtype == nw.Boolean or dtype.is_numeric():
        plain = _is_plain(dtype) and not (dtype == nw.Boolean and column.null_count())
        return Numbers((column if plain else column.cast(nw.Float64)).to_numpy())
    if dtype in (nw.Datetime, nw.Date, nw.Duration):
        zoned = getattr(dtype, "time_zone", None)
        return from_values(
            (column.dt.convert_time_zone("UTC").dt.replace_time_zone(None) if zoned else column).to_numpy()
        )
    if dtype == nw.Categorical and _is(native := column.to_native(), get_pyarrow(), "ChunkedArray"):
        whole = native.unify_dictionaries().combine_chunks()  # whose values need not be text
        codes = whole.indices.cast("int64").fill_null(len(whole.dictionary)).to_numpy()
        return Coded(codes, [*whole.dictionary.to_pylist(), None], True)
    if dtype not in (nw.String, nw.Categorical, nw.Enum):
        return from_values(column.to_list())
    text = column.cast(nw.String).fill_null("")
    distinct = text.unique(maintain_order=True).to_list()
    return Coded(
        text.replace_strict(distinct, range(len(distinct)), return_dtype=nw.Int32).to_numpy(),
        distinct,
        dtype != nw.String,
    )
