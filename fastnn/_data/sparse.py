"""SciPy's sparse matrices and arrays, in the one form that backends take."""

import sys
from typing import Any, NamedTuple

import numpy as np

from .tables import first_where, real_array


class SparseTable(NamedTuple):
    """Compressed sparse rows. Entries may repeat, and then add up."""

    values: np.ndarray  # of the network's dtype
    inputs: np.ndarray  # int32: each value's column
    starts: np.ndarray  # int64: where each row begins, and then where the last ends
    shape: tuple[int, int]


def is_sparse(values: Any) -> bool:
    """Without importing SciPy, which a user who has a sparse matrix has done already."""
    issparse = getattr(sys.modules.get("scipy.sparse"), "issparse", None)
    return issparse is not None and issparse(values)


def sparse_table(matrix: Any, name: str, dtype: np.dtype) -> SparseTable:
    if matrix.ndim != 2 or 0 in matrix.shape:
        raise ValueError(f"{name} must have rows and columns, but has shape {matrix.shape}")
    if matrix.shape[1] >= 2**31:
        raise ValueError(f"{name} has {matrix.shape[1]} columns; the limit is 2**31 - 1")
    rows = matrix.tocsr()
    starts, inputs = np.require(rows.indptr, np.int64, ["C", "A"]), rows.indices
    # SciPy does not check these when it builds a matrix, and the kernels would read where they point.
    ordered = len(starts) == rows.shape[0] + 1 and starts[0] == 0 and (np.diff(starts) >= 0).all()
    if not ordered or starts[-1] > min(len(inputs), len(rows.data)):
        raise ValueError(f"{name} is not a valid sparse matrix: its indptr does not fit its entries")
    if first_where(inputs, lambda block: (block < 0) | (block >= rows.shape[1])) is not None:
        raise ValueError(f"{name} is not a valid sparse matrix: an index is outside its {rows.shape[1]} columns")
    values = np.require(real_array(rows.data, f"{name}.data", dtype), dtype, ["C", "A"])
    return SparseTable(values, np.require(inputs, np.int32, ["C", "A"]), starts, rows.shape)
