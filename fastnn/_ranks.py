"""The processes that make one call together, and how a failure in one reaches the rest.

Outside an epoch every exchange is the same all-gather, so a rank that fails always knows what the
others will do next, and joins it with its cause. `_backends/mpi.py` does likewise inside an epoch.
"""

import contextlib
import os
import platform
import signal
import threading
import zlib
from collections.abc import Iterator
from typing import Any, TypeVar

from fastnn_kernels.cpu.threads import available_threads

Item = TypeVar("Item")

_KINDS = (KeyboardInterrupt, MemoryError, TypeError, ValueError, OSError)  # which other ranks raise as such
_FAILURE, _END = "a failure", "the end of the call"


class Ranks:
    """`comm` is an mpi4py communicator, or None for this process alone."""

    def __init__(self, comm: Any = None) -> None:
        if not (comm is None or hasattr(comm, "Allreduce")):
            raise TypeError(f"comm must be an mpi4py communicator, such as MPI.COMM_WORLD, not {comm!r}")
        self.comm = comm
        self.rank: int = 0 if comm is None else comm.Get_rank()
        self.size: int = 1 if comm is None else comm.Get_size()
        self._settled = False  # whether no rank waits for another exchange
        self._exchanging = self._interrupted = False

    def gather(self, topic: str, item: Item) -> list[Item]:
        """Every rank's item. Raises, on all of them, if one has failed or is elsewhere in the program."""
        if self.size == 1:
            return [item]
        with self.uninterrupted():
            messages = self.comm.allgather((topic, item))
            astray = any(their_topic != topic for their_topic, _ in messages)
            self._settled = astray or topic == _END
        for rank, (their_topic, content) in enumerate(messages):
            if their_topic == _FAILURE:
                raise content[0](f"rank {rank} failed with {content[1]}")
        if astray:
            raise RuntimeError(f"the ranks made different calls: they wait for {[topic for topic, _ in messages]}")
        return [content for _, content in messages]

    def first(self, topic: str, item: Item) -> Item:
        """Rank 0's item."""
        return self.gather(topic, None if self.rank else item)[0]  # type: ignore[return-value]

    def agree(self, topic: str, item: Any) -> None:
        first, *others = self.gather(topic, item)
        for rank, other in enumerate(others, 1):
            if other != first:
                raise ValueError(
                    f"all ranks need the same {topic}, but 0 has {first!s:.300} and {rank} has {other!s:.300}"
                )

    def agree_on_array(self, topic: str, array: Any) -> None:
        if self.size > 1:
            self.agree(topic, f"checksum {zlib.crc32(array.data):08x}")

    def share_of_cores(self) -> int:
        """The most threads for this rank: its cores, divided among the ranks of its machine that may run on them."""
        import joblib  # slow to import

        machine, cores = platform.node(), os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else {0}
        places = self.gather("the cores", (machine, cores))
        rivals = sum(there == machine and bool(cores & theirs) for there, theirs in places)
        return max(1, min(available_threads(), joblib.cpu_count() // rivals))

    def together(self) -> contextlib.AbstractContextManager[None]:
        """Around a whole call: it ends on every rank, or raises on every rank."""
        return contextlib.nullcontext() if self.size == 1 else self._together()

    @contextlib.contextmanager
    def uninterrupted(self) -> Iterator[None]:
        """Ctrl-C waits for an exchange and its bookkeeping, or this rank would lose its place among them."""
        outer, self._exchanging = self._exchanging, True
        try:
            yield
        finally:
            self._exchanging = outer
        if self._interrupted and not outer:
            self._interrupted = False
            raise KeyboardInterrupt

    @contextlib.contextmanager
    def _together(self) -> Iterator[None]:
        with contextlib.ExitStack() as restore:
            usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            if usual and threading.current_thread() is threading.main_thread():
                restore.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, self._on_interrupt))
            try:
                yield
                self.gather(_END, None)
            except BaseException as error:
                if not self._settled:
                    self._exchanging = True
                    kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
                    self.comm.allgather((_FAILURE, (kind, f"{type(error).__name__}: {error}")))
                raise

    def _on_interrupt(self, *_: Any) -> None:
        if not self._exchanging:
            raise KeyboardInterrupt
        self._interrupted = True


ALONE = Ranks()
