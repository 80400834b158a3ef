"""Matrix products: the blocks that keep a tile fed from the caches."""

from ..memory import LINE_BYTES
from ..staging import Pointer
from .compilation import inner
from .matrix import Matrix, Strided, corner, exists, item_bytes, shift
from .packing import pack, pack_transposed
from .schedule.instructions import Finish
from .skipping import multiply_skipping, pays_to_skip
from .tile import Epilogue, Panels, by_floats, by_pairs
from .tuning import BLOCK_ROW_BYTES, DEPTH_BLOCK, PACK_ABOVE_BYTES, PACK_ABOVE_ROWS, TUNING

PANEL_BYTES = TUNING.panel_vectors * TUNING.vector_bytes
NOTHING = int(Finish.NOTHING)


@inner
def as_panels(rows: int, columns: int, depth: int, right: Matrix, transposed: bool, spare: Pointer) -> Panels:
    """A block of the right operand for `rows` rows of the left, packed into `spare` if that pays."""
    width = PANEL_BYTES // item_bytes(spare)
    line = LINE_BYTES // item_bytes(spare)
    packed = Panels(spare, width, ((depth + line - 1) & -line) * width + line)
    if transposed:
        pack_transposed(depth, columns, right, packed)
    elif rows > PACK_ABOVE_ROWS and depth * right.stride * item_bytes(spare) > PACK_ABOVE_BYTES:
        pack(depth, columns, right, packed)
    else:
        return Panels(right.data, right.stride, width)
    return packed


@inner
def multiply_block(
    rows: int, columns: int, depth: int, left: Strided, right: Panels, end: Epilogue, paired: int
) -> None:
    """`end.result` = epilogue(left @ right)."""
    if paired:
        by_pairs(rows, columns, depth, left, right, end)
    elif pays_to_skip(rows, columns, depth, left):
        multiply_skipping(rows, columns, depth, left, right, end)
    else:
        by_floats(rows, columns, depth, left, right, end)


@inner
def multiply(
    rows: int,
    columns: int,
    depth: int,
    left: Strided,
    right: Matrix,
    transposed: bool,
    end: Epilogue,
    paired: int,
    spare: Pointer,
) -> None:
    """`end.result` = epilogue(left @ right), or left @ right.T."""
    column_block = BLOCK_ROW_BYTES // item_bytes(spare)
    for column in range(0, columns, column_block):
        width = min(column_block, columns - column)
        result, slopes = corner(end.result, 0, column), corner(end.slopes, 0, column)
        addend = corner(end.addend, 0, column) if exists(end.addend) else end.addend
        for k in range(0, max(depth, 1), DEPTH_BLOCK):
            part = min(DEPTH_BLOCK, depth - k)
            block = corner(right, column, k) if transposed else corner(right, k, column)
            multiply_block(
                rows,
                width,
                part,
                Strided(shift(left.data, k * left.column_step), left.row_step, left.column_step),
                as_panels(rows, width, part, block, transposed, spare),
                Epilogue(result, addend, end.finish if k + part == depth else NOTHING, slopes),
                paired,
            )
            addend = result
