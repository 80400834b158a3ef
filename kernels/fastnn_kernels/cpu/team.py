"""How the members of a team divide work and wait for each other."""

from ..memory import LINE_BYTES
from ..staging import Value, kernel, span, when
from .compilation import inner
from .job import FLAG_BYTES, Team
from .matrix import Matrix
from .system import observe, pause, publish, yield_core
from .tuning import CLAIM_BYTES, SPINS_BEFORE_YIELD


@inner
def share(team: Team, count: int, granule: int) -> tuple[int, int]:
    """This member's part of range(count), cut at multiples of `granule`."""
    if team.size == 1:
        return 0, count
    granules = (count + granule - 1) // granule
    first, stop = granules * team.member // team.size, granules * (team.member + 1) // team.size
    return first * granule, min(stop * granule, count)


def _ask_for(team: Team, matrix: Matrix, rows: Value, *, to_write: bool) -> None:
    count, size = rows * matrix.stride, matrix.dtype.itemsize
    with when((team.size > 1) & (count <= CLAIM_BYTES // size)):
        for index in span(count, LINE_BYTES // size):
            matrix.data.prefetch(index, to_write=to_write)


@kernel()
def fetch(team: Team, matrix: Matrix, rows: Value) -> None:
    """Asks at once for rows that another member may have written, so that their long latencies overlap."""
    _ask_for(team, matrix, rows, to_write=False)


@kernel()
def claim(team: Team, matrix: Matrix, rows: Value) -> None:
    """Likewise for rows that others have read, and that this member is about to write."""
    _ask_for(team, matrix, rows, to_write=True)


@inner
def turns_taken(flags: int, member: int) -> int:
    return observe(flags + (member + 1) * FLAG_BYTES)


@inner
def barrier(flags: int, member: int, size: int, turn: int) -> bool:
    """Waits until every member has reached its `turn`th barrier. False if the team was told to stop."""
    publish(flags + (member + 1) * FLAG_BYTES, turn)
    for other in range(size):
        spins = 0
        while observe(flags + (other + 1) * FLAG_BYTES) < turn:
            spins += 1
            if spins < SPINS_BEFORE_YIELD:
                pause()
            elif observe(flags):
                return False
            else:
                yield_core()  # the other member may be waiting for this very core
    return True
