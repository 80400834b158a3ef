"""Many fits in step: each round answers one request of every fit, with one launch for all that are alike."""

import contextlib
from collections import defaultdict, deque
from collections.abc import Sequence
from typing import Any

from fastnn_kernels.cuda.runtime import free_share, limits

from ..work import Training, Work
from .session import CROWD_UPLOADS, LOCK, Order, Uploads, run_orders

CROWD = 4  # fewer fits than this are faster with the whole GPU each
FITS_A_PROCESSOR = 4
LEAST_FREE_SHARE = 0.3  # of the GPU's memory, below which no more fits start


def serve(works: Sequence[Work[None]]) -> None:
    waiting, orders = deque(works), dict[Work[None], Order]()

    def advance(work: Work[None], answer: Any) -> None:
        try:
            request: Any = work.send(answer)
        except StopIteration:
            orders.pop(work, None)
            return
        if isinstance(request, Training):
            orders[work] = request.session.training_order(request.plan)  # type: ignore[attr-defined]
        else:
            orders[work] = request.session.inference_order(request.depth, request.objective)

    with LOCK, contextlib.ExitStack() as cleanup:
        cleanup.callback(CROWD_UPLOADS.reset, CROWD_UPLOADS.set(Uploads(crowded=len(works) >= CROWD)))
        while waiting or orders:
            room = FITS_A_PROCESSOR * limits().processors
            while waiting and len(orders) < room and (not orders or free_share() > LEAST_FREE_SHARE):
                advance(cleanup.enter_context(contextlib.closing(waiting.popleft())), None)
            groups: dict[Any, list[Work[None]]] = defaultdict(list)
            for work, order in orders.items():
                program = order.workspace.program
                groups[(program.dtype, order.workspace.on_chip) if program.in_one_block else work].append(work)
            for group in groups.values():
                answers = run_orders([orders[work] for work in group], lambda fraction: None)
                for work, answer in zip(group, answers, strict=True):
                    advance(work, answer)
