"""How many threads run the next slice of a job, and how long that slice is.

Whether a second thread helps depends on how far apart the cores are and on what else they are
doing, and both change within seconds. Results do not depend on the team's size, so it is measured.
"""

import functools
import time
from collections.abc import Callable

import numpy as np

from .threads import run_team

SLICE_SECONDS = 0.02  # Python sees Ctrl-C between slices
TRIAL_SECONDS = 0.002
TRIAL_SHARE = 0.02  # of the time may be lost to trying other sizes
ASSUMED_FLOPS, ASSUMED_OVERHEAD = 1e10, 3e-7  # until a tick is measured
TEAM_TICK_FLOPS = 3e5  # a member's least share of a tick that can pay for its barriers
WAKE_SECONDS = 1.5e-4  # to start a team and to hear back from it
TEAM_SLICE_SECONDS = 5e-4  # the least work that can pay for waking a thread
# A slice is timed from this tick on, once its threads are awake and their caches are warm.
WARM_TICKS = 2


class Pacer:
    def __init__(self, tick_flops: float) -> None:
        self._assumed = ASSUMED_OVERHEAD + tick_flops / ASSUMED_FLOPS
        self._most = max(1, int(tick_flops / TEAM_TICK_FLOPS))
        self._tick_seconds: dict[int, float] = {}  # by team size, as last measured
        self._credit = 0.0  # seconds that trials may lose
        # What teams have lately gained over one thread, all told. On a busy machine a trial can win where
        # slices lose, to a slow wake or a stolen core. So a team stakes no more than this, and waits out a debt.
        self._savings = SLICE_SECONDS
        self._best = self._trials = 0  # the fastest size, and how many trials it has won

    def wants_slices(self, ticks: int) -> bool:
        """False for a job that is too short to share or to need interrupting."""
        seconds = ticks * self._tick_seconds.get(1, self._assumed)
        return seconds > (TEAM_SLICE_SECONDS if self._most > 1 else SLICE_SECONDS)

    def next_slice(self, threads: int, remaining: int) -> tuple[int, int]:
        """A team size of at most `threads`, and a number of ticks."""
        known, largest = self._tick_seconds, min(threads, self._most) if self._savings >= 0 else 1
        sizes = team_sizes(largest)
        fastest = min(known.values(), default=self._assumed)
        trial = min(_ticks(SLICE_SECONDS, fastest), WARM_TICKS + _ticks(TRIAL_SECONDS, fastest))
        for size in (largest >> halvings for halvings in range(largest.bit_length())):
            if size not in known:
                return size, trial
        waking = WAKE_SECONDS / min(remaining, _ticks(SLICE_SECONDS, fastest))
        best, *others = sorted(known.keys() & sizes, key=lambda size: known[size] + waking * (size > 1))
        place = sizes.index(best)
        for size in sizes[max(0, place - 1) : place + 2]:  # after the halves, those on either side of the best
            if size not in known:
                return size, trial
        if best != self._best:
            self._best, self._trials = best, 0
        if others:
            rival = others[self._trials % len(others)]
            # Even a close rival costs something. A very slow one may have been unlucky, so it is
            # believed only by degrees.
            loss = trial * (known[rival] - 0.8 * known[best])
            if min(loss, TRIAL_SECONDS / 8 * 2 ** min(self._trials, 20)) <= self._credit:
                self._credit, self._trials = 0.0, self._trials + 1
                return rival, trial
        stake = SLICE_SECONDS if best == 1 else min(SLICE_SECONDS, TRIAL_SECONDS + self._savings)
        return best, _ticks(stake, known[best])

    def settle(self, size: int, ticks: int, seconds: float) -> None:
        """Takes a whole slice's time, with the waking of its team and the wait for it."""
        alone = ticks * self._tick_seconds[1] if 1 in self._tick_seconds else seconds
        gain = alone - seconds if size > 1 else TRIAL_SHARE * seconds
        self._savings = min(max(self._savings + gain, -SLICE_SECONDS / 2), 5 * SLICE_SECONDS)

    def record(self, size: int, ticks: int, seconds: float) -> None:
        self._credit += TRIAL_SHARE * seconds
        measured = seconds / ticks
        known = self._tick_seconds.get(size, measured)
        # A short slice, such as an epoch's last few ticks, may be slow from overhead alone.
        trust = 1.0 if measured < known else min(1.0, seconds / TRIAL_SECONDS) ** 2
        self._tick_seconds[size] = known + trust * (measured - known)

    def run(
        self,
        work: Callable[[int, int, int, int], bool],
        ticks: range,
        flags: np.ndarray,
        threads: Callable[[], int],
        report: Callable[[float], None],
    ) -> None:
        """Runs `work(member, size, first, stop)` in slices, each on the team that is fastest then, until it is false.

        `work` must own all that it points to, in case an interrupt leaves a member behind.
        """
        if not self.wants_slices(len(ticks)):
            work(0, 1, ticks.start, ticks.stop)
            return
        most, done, ended = min(threads(), len(flags) - 1), ticks.start, False

        def take_part(size: int, first: int, stop: int, member: int) -> None:
            nonlocal ended
            if member:
                work(member, size, first, stop)
                return
            if size > 1:
                warm = first + WARM_TICKS if stop - first > WARM_TICKS else first
                work(0, size, first, first := warm)
            began = time.perf_counter()
            if not (ended := not work(0, size, first, stop)):
                self.record(size, stop - first, time.perf_counter() - began)

        while done < ticks.stop:
            size, count = self.next_slice(most, ticks.stop - done)
            stop, began = min(ticks.stop, done + count), time.perf_counter()
            flags.fill(0)
            run_team(size, functools.partial(take_part, size, done, stop), lambda: flags[0].fill(1))
            if ended:
                return
            self.settle(size, stop - done, time.perf_counter() - began)
            report((done := stop) / ticks.stop)


@functools.cache
def team_sizes(largest: int) -> list[int]:
    """Its halves, and three quarters of each: a machine's cores may be of two kinds, or partly busy."""
    halves = [largest >> halvings for halvings in range(largest.bit_length())]
    return sorted({*halves, *(-(-3 * half // 4) for half in halves), min(2, largest)})


def _ticks(seconds: float, tick_seconds: float) -> int:
    return max(1, int(seconds / tick_seconds))
