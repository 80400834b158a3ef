"""Large products in bfloat16.

Two factors that are summed over share the bits of one float32. Any two will do, if both operands agree,
so k goes with k + half and no lane has to move. The result is an ordinary product of half the depth.
"""

from collections.abc import Iterator

from .instructions import Instruction, Opcode
from .lowering import Scratch

# Below any of these, rounding the factors costs more than their product saves.
LEAST_SIDE = 64
LEAST_ROWS = 32
LINE = 16  # of float32


def pays(op: Instruction, chunk_rows: int) -> bool:
    product = op.code in (Opcode.PRODUCT, Opcode.GRADIENT, Opcode.LEARN) and op.source.stride > 0
    return product and min(op.depth, op.columns) >= LEAST_SIDE and chunk_rows >= LEAST_ROWS


def paired(ops: list[Instruction], scratch: Scratch, chunk_rows: int) -> tuple[list[Instruction], list[Instruction]]:
    """What the team must round first, and then the operations with their large products paired."""
    shared: list[Instruction] = []

    def by_pairs(op: Instruction) -> Iterator[Instruction]:
        if op.code == Opcode.PRODUCT:
            half = -(-op.depth // (2 * LINE)) * LINE
            left = scratch.matrix(chunk_rows, half)
            right = scratch.matrix(op.columns, half) if op.transposed else scratch.matrix(half, op.columns)
            shared.append(op._replace(code=Opcode.PAIR_WEIGHTS, target=right, position=half))
            yield Instruction(Opcode.PAIR_SIGNALS, op.depth, source=op.source, target=left, position=half)
            op = op._replace(depth=half)
        else:
            left, right = (scratch.matrix(-(-chunk_rows // 2), columns) for columns in (op.depth, op.columns))
            shared.append(Instruction(Opcode.PAIR_ROWS, op.depth, source=op.source, target=left))
            shared.append(Instruction(Opcode.PAIR_ROWS, op.columns, source=op.deltas, target=right))
        yield op._replace(source=left, deltas=right, paired=True)

    rest = [step for op in ops for step in (by_pairs(op) if pays(op, chunk_rows) else [op])]
    return shared, rest
