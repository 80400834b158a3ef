"""How the networks for a table are chosen."""

import math

import numpy as np

from .._network import Network, Stream, generator
from .training import Member, Problem

P = {}
INFO = {}
DEFAULT = dict(
    bins=16, w1=64, w2=128, w3=0, epochs=20, batch=1, rate=0.008, l1=1.5, d1=0.15, d2=0.15, decay=3, warm=0.1, b1=0.1, b2=0.01,
    init=1, init2=1, power=1, last=0, l2=0, members=2, act="relu",
)


def bins_for(effort: str, rows: int) -> int:
    return round(P["bins"]) if "bins" in P else int(np.clip(rows**0.5 / 4, 16, 64))


def unexplained(problem: Problem) -> float:
    """A pilot network's held-out loss as a share of a constant's: near 0 for a clean table, and 1 for noise."""
    rows = generator(problem.seed, Stream.VALIDATION).permutation(problem.data.row_numbers)[:8000]
    if len(rows) < 16:
        return 1.0
    held, rest = np.split(rows, [len(rows) // 4])
    pilot = Member((48, 48), 8, int(np.clip(2 ** round(np.log2(len(rest)) / 2), 16, 512)), 0.01, 2)
    objective = problem.loss.objective(len(problem.constant))

    def held_loss(network: Network, threads: int | None) -> float:
        return network.backend(problem.device).open(network.scaled(problem.on(held).data)).infer(None, objective, threads)[1]

    (loss,) = problem.on(rest).trained([pilot], held_loss)
    return float(np.clip(loss / (held_loss(problem.untrained(pilot._replace(widths=(1, 1)), 0), 1) + 1e-30), 0.05, 1))


def members_for(effort: str, problem: Problem) -> list[Member]:
    n = problem.data.rows
    if not P:
        INFO["noise"] = u = unexplained(problem)
        noise = 2 * u
        length = noise**-0.5 * min(1, (12_000 if problem.loss.link else 4000) / n) ** 0.5
        batch = int(np.clip(2 ** round(np.log2(n) / 2), 16, 512))
        return [Member((128 if len(problem.constant) > 2 else 64, 128), max(2, round(20 * length)), batch, 0.008 * noise**-0.25, 1.5 * noise, (0.15 * noise,) * 3)] * 2
    p = DEFAULT | P
    widths = tuple(16 * max(1, round(p[w] / 16)) for w in ("w1", "w2", "w3") if p[w])
    return [Member(widths, max(1, round(p["epochs"])), max(4, round(p["batch"])), p["rate"], p["l1"], (min(p["d1"], .6), min(p["d2"], .6), min(p["d2"], .6)), p["decay"], min(p["warm"], .7), 1 - min(p["b1"], 1), 1 - min(p["b2"], .5), p["act"], p["init"], p["init2"], p["power"], p["last"], p["l2"])] * round(p["members"])


def spread_member(problem):
    return Member((32, 32), 10, 64, 0.004, 3, (0.2, 0.2))
