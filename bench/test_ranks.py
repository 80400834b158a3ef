"""One-thread ranks over TCP on loopback, beside one rank and PyTorch's DistributedDataParallel with Gloo."""

from pathlib import Path

import pytest

from launching import MPIEXEC, on_ranks
from peers import INSTALLED

pytestmark = pytest.mark.skipif(not MPIEXEC.exists(), reason="needs MPICH")


class Ranks:
    def __init__(self, name, count, *arguments):
        self.name, self._command = name, (count, Path(__file__).with_name("on_ranks.py"), *arguments)

    def seconds(self):
        done = on_ranks(*self._command)
        assert done.stdout, done.stderr
        self.first_loss, seconds = map(float, done.stdout.split())
        return seconds


@pytest.mark.parametrize("average_every", [None, 10])
def test_two_ranks(average_every, relay, tmp_path):
    ours, rivals = Ranks("two ranks", 2, "ours", *[average_every] * bool(average_every)), [Ranks("one rank", 1, "ours")]
    if "PyTorch" in INSTALLED and not average_every:
        rivals.append(Ranks("PyTorch DDP", 2, "distributed_data_parallel", tmp_path / "store"))
    relay(ours, rivals)
    assert [rival.first_loss for rival in rivals] == pytest.approx([ours.first_loss] * len(rivals), rel=0.2)


def test_all_reduce_of_one_number(relay):
    relay(
        Ranks("", 2, "all_reduce", 1),
        [Ranks(f"{count:,} numbers", 2, "all_reduce", count) for count in (60_000, 10**6)],
    )
