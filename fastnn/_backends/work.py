"""Fits as generators of requests, so that a backend may serve one fit or many at a time."""

import contextlib
import threading
from collections.abc import Callable, Generator, Sequence
from typing import Any, NamedTuple, TypeVar

from fastnn_kernels.cpu import threads as teams
from fastnn_kernels.plan.stages import Objective

from .protocol import Pass, Session

Result = TypeVar("Result")


class Training(NamedTuple):
    """Answered with what `Session.train` returns."""

    session: Session
    plan: Pass
    report: Callable[[float], None]


class Inference(NamedTuple):
    """Answered with what `Session.infer` returns."""

    session: Session
    depth: int | None
    objective: Objective | None


Work = Generator[Training | Inference, Any, Result]


class _Cancelled(Exception):
    pass


def serve(work: Work[Result], threads: int | None, cancelled: threading.Event | None = None) -> Result:
    """Answers each request as it comes. However this ends, `work` is closed, and so tidies up."""

    def report(fraction: float) -> None:
        if cancelled and cancelled.is_set():
            raise _Cancelled
        assert isinstance(request, Training)
        request.report(fraction)

    answer: Any = None
    with contextlib.closing(work):
        while not (cancelled and cancelled.is_set()):
            try:
                request = work.send(answer)
            except StopIteration as end:
                return end.value
            if isinstance(request, Training):
                answer = request.session.train(request.plan, threads, report)
            else:
                answer = request.session.infer(request.depth, request.objective, threads)
        raise _Cancelled


def serve_on_cores(works: Sequence[Work[None]], threads: int | None) -> None:
    """One work to a core, in the order given. An exception in any of them stops them all."""
    threads = threads or teams.available_threads()
    pending, cancelled, size = list(reversed(works)), threading.Event(), min(threads, len(works))

    def member(_: int) -> None:
        with contextlib.suppress(_Cancelled):
            while (work := teams.take(pending)) is not None:
                serve(work, threads // size, cancelled)

    teams.run_team(size, member, cancelled.set)
