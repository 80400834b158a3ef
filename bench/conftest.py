"""The race: fastnn and its rivals take turns, and one table at the end gives the ratios."""

import statistics
import time
from collections import defaultdict
from typing import NamedTuple

import pytest

import machine
from fastnn_kernels.cpu import threads, tuning
from rivals import SETTLE_SECONDS, TURN_SECONDS, dismiss, median_seconds
from standings import Standings

TURNS = 3
RESULTS, STANDINGS = [], Standings()


class Result(NamedTuple):
    name: str
    seconds: float
    rivals: dict[str, float]  # each at its better thread count
    against: tuple[str, ...]  # the rivals that the ratio is taken against
    flops: float | None
    threads: int
    barrier: float
    note: str
    group: str | None  # whose ratios get a geometric mean

    @property
    def fastest(self):
        return min(self.against, key=self.rivals.get, default=None)

    @property
    def ratio(self):
        return self.rivals[self.fastest] / self.seconds


def pytest_addoption(parser):
    parser.addoption("--charts", metavar="FOLDER", help="draw the epochs and the raw tables of this run")


@pytest.fixture(scope="module", autouse=True)
def _new_peers():
    yield
    dismiss()


@pytest.fixture
def race(benchmark, request):
    def run(call, rivals=(), *, against=None, flops=None, cores=None, note="", group=None, turns=TURNS, calls=1):
        """Times are divided by `calls`, if every contestant makes that many at a go."""
        cores, times, barriers = cores or threads.available_threads(), defaultdict(list), []
        calls_a_turn = max(1, min(200, int(2 * TURN_SECONDS / median_seconds(call))))
        rounds = iter(range(turns * calls_a_turn))

        def give_rivals_their_turn():
            if next(rounds) % calls_a_turn == 0:
                for rival in rivals:
                    times[rival].append(rival.seconds() / calls)
                    time.sleep(SETTLE_SECONDS)
                barriers.append(machine.barrier_seconds(cores))

        benchmark.pedantic(call, setup=give_rivals_their_turn, rounds=turns * calls_a_turn)
        best = {}
        for rival, seconds in times.items():
            best[rival.name] = min(statistics.median(seconds), best.get(rival.name, float("inf")))
        name = request.node.name.removeprefix("test_")
        compared = tuple(against or best)
        RESULTS.append(
            Result(
                name,
                benchmark.stats["median"] / calls,
                best,
                compared,
                flops,
                cores,
                statistics.median(barriers),
                note,
                group,
            )
        )

    return run


@pytest.fixture
def standings():
    return STANDINGS


@pytest.fixture
def relay(request):
    """A race in which every contestant runs elsewhere, and reports its own time."""

    def run(ours, rivals, *, note="", turns=TURNS):
        times = [[contestant.seconds() for contestant in (ours, *rivals)] for _ in range(turns)]
        seconds, *others = map(statistics.median, zip(*times, strict=True))
        for rival, theirs in zip(rivals, others, strict=True):
            name = request.node.name.removeprefix("test_")
            RESULTS.append(Result(name, seconds, {rival.name: theirs}, (rival.name,), None, 1, 0, note, None))

    return run


def _time(seconds):
    unit, size = ("s", 1) if seconds >= 0.9995 else ("ms", 1e-3) if seconds >= 0.9995e-3 else ("µs", 1e-6)
    return f"{seconds / size:.3g} {unit}"


@pytest.hookimpl(trylast=True)
def pytest_unconfigure(config):
    print(*STANDINGS.lines(), sep="\n")
    if folder := config.getoption("--charts"):
        import chart

        if epochs := [result for result in RESULTS if result.name.startswith("epoch[")]:
            chart.draw_epochs(epochs, f"{folder}/speed.svg")
        if STANDINGS.rows:
            chart.draw_tables(STANDINGS, f"{folder}/tables.svg")
    if not RESULTS:
        return
    peaks = {cores: machine.peak_flops(cores) for cores in {result.threads for result in RESULTS}}
    rows = [["case", "fastnn", "ratio", "against", "of peak", "barrier", "others", "note"]]
    for result in RESULTS:
        fastest = result.fastest
        rows.append(
            [
                result.name,
                _time(result.seconds),
                f"{result.ratio:.2f}×" if fastest else "",
                f"{fastest} {_time(result.rivals[fastest])}" if fastest else "",
                f"{result.flops / result.seconds / peaks[result.threads]:.0%}" if result.flops else "",
                _time(result.barrier) if result.threads > 1 else "",
                ", ".join(f"{name} {_time(seconds)}" for name, seconds in result.rivals.items() if name != fastest),
                result.note,
            ]
        )
    for group in dict.fromkeys(result.group for result in RESULTS if result.group):
        mean = statistics.geometric_mean(result.ratio for result in RESULTS if result.group == group)
        rows.append([f"geometric mean[{group}]", "", f"{mean:.2f}×", *[""] * 5])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    peak = ", ".join(f"{flops / 1e9:.0f} GFLOP/s on {cores}" for cores, flops in sorted(peaks.items()))
    print(f"\nMedians. {tuning.INSTRUCTION_SET}; float32 peak {peak} core(s).")
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())
