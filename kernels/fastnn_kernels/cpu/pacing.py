"""How many threads run the next slice of a job, and how long that slice is.

Whether a second thread helps depends on how far apart the cores are and on what else they are
doing, and both change within seconds. Results do not depend on the team's size, so it is measured.
"""

SLICE_SECONDS = 0.02  # Python sees Ctrl-C between slices
TRIAL_SECONDS = 0.002
TRIAL_SHARE = 0.02  # of the time may be lost to trying other sizes
ASSUMED_FLOPS = 1e10  # until something is measured
TEAM_TICK_FLOPS = 3e5  # a member's least share of a tick that can pay for its barriers
TEAM_SLICE_SECONDS = 5e-4  # the least work that can pay for waking a thread


class Pacer:
    def __init__(self, tick_flops: float) -> None:
        self._assumed = tick_flops / ASSUMED_FLOPS
        self._most = max(1, int(tick_flops / TEAM_TICK_FLOPS))
        self._tick_seconds: dict[int, float] = {}  # by team size, as last measured
        self._credit = 0.0  # seconds that trials may lose
        self._trials = 0

    def wants_team(self, ticks: int) -> bool:
        return self._most > 1 and ticks * self._tick_seconds.get(1, self._assumed) > TEAM_SLICE_SECONDS

    def next_slice(self, threads: int) -> tuple[int, int]:
        """A team size of at most `threads`, and a number of ticks."""
        largest = min(threads, self._most)
        sizes = [largest >> halvings for halvings in range(largest.bit_length())]
        for size in sizes:
            if size not in self._tick_seconds:
                return size, self._ticks(size, TRIAL_SECONDS)
        best, *others = sorted(sizes, key=self._tick_seconds.__getitem__)
        if others:
            rival = others[self._trials % len(others)]
            ticks = self._ticks(rival, TRIAL_SECONDS)
            # Even a close rival costs something: its members' caches are cold.
            loss = ticks * (self._tick_seconds[rival] - 0.8 * self._tick_seconds[best])
            if loss <= self._credit:
                self._credit, self._trials = 0.0, self._trials + 1
                return rival, ticks
        return best, self._ticks(best, SLICE_SECONDS)

    def record(self, size: int, ticks: int, seconds: float) -> None:
        self._credit += TRIAL_SHARE * seconds
        measured = seconds / ticks
        known = self._tick_seconds.get(size, measured)
        # A short slice, such as an epoch's last few ticks, may be slow from overhead alone.
        trust = 1.0 if measured < known else min(1.0, seconds / TRIAL_SECONDS) ** 2
        self._tick_seconds[size] = known + trust * (measured - known)

    def _ticks(self, size: int, seconds: float) -> int:
        tick_seconds = self._tick_seconds.get(size, min(self._tick_seconds.values(), default=self._assumed))
        return max(1, int(seconds / tick_seconds))
