"""How the networks for a table are chosen: from its size, and from how much of y a small pilot network explains.

Each setting is a power law. The constants were fitted by a random search on 36 real tables (`bench/raw_tables.py`).
"""

import itertools
from typing import NamedTuple

import numpy as np

from .._network import Stream, generator
from . import goals
from .goals import Goal
from .training import Member, Problem

USUAL_ROWS, USUAL_CELLS, USUAL_NOISE = 8000, 16, 0.5
PILOT_ROWS, LEAST_PILOT_ROWS, LEAST_NOISE = 6000, 16, 0.07
TRIAL_ROWS, LEAST_TRIAL_ROWS = 12_000, 1000  # on which the goals are compared
ROOMY_COLUMNS = 96
LANES = 16  # widths are multiples of this


class Effort(NamedTuple):
    members: int
    bins: float  # on a table of the usual size
    # Each of these multiplies what "fast" does.
    width: float = 1.0
    batch_rows: float = 1.0
    work: float = 1.0  # the most that a member may do
    patience: float = 0.0  # how much longer a table trains for being large or clean, or for having many classes


EFFORTS = {"fast": Effort(2, 42), "thorough": Effort(8, 65, 1.25, 1.5, 4.0, 1.0)}
# For a number, by each goal's loss: what multiplies the epochs, the rate and the L1.
GOAL_FACTORS = {"mse": (1.0, 1.0, 0.85), "cross_entropy": (0.8, 0.8, 0.55), "poisson": (1.1, 1.3, 0.4)}


def bins_for(effort: str, rows: int, columns: int) -> int:
    usual = EFFORTS[effort].bins
    most = usual * np.clip(ROOMY_COLUMNS / columns, 0.4, 3)  # so that a wide table's weights stay in the cache
    return round(np.clip(usual * (rows / USUAL_ROWS) ** 0.33, 8, most))


def members_for(name: str, problem: Problem, plain: Goal) -> list[Member]:
    """`plain` is the classes, or the mean."""
    effort, noise, chosen = EFFORTS[name], _unexplained(problem, plain), [plain]
    if plain.scaling and np.all(plain.varies):
        chosen += [goals.histogram(problem.data, plain)] if len(plain.constant) == 1 else []
        if effort.members > 2:
            chosen = _best_mixture(problem, [*chosen, goals.product(problem.data, plain)], noise, effort.members)
    return [_member(effort, problem, goal, noise) for goal in itertools.islice(itertools.cycle(chosen), effort.members)]


def spread_member(problem: Problem, goal: Goal) -> Member:
    """For the sizes of errors, which are mostly noise."""
    return _member(EFFORTS["fast"], problem, goal, 0.7)


def _sampled(problem: Problem, most: int) -> tuple[Problem, Problem]:
    """Some of the rows to train on, and a third as many to score."""
    rng = generator(problem.seed, Stream.VALIDATION)
    rows = rng.choice(problem.data.row_numbers, min(problem.data.rows, most), replace=False)
    return problem.on(rows[len(rows) // 4 :]), problem.on(rows[: len(rows) // 4])


def _unexplained(problem: Problem, goal: Goal) -> float:
    """A pilot network's held-out loss as a share of a constant's: near 0 for a clean table, and 1 for noise."""
    if problem.data.rows < LEAST_PILOT_ROWS:
        return 1.0
    kept, held = _sampled(problem, PILOT_ROWS)
    pilot = Member(goal, (32, 32), 6, max(16, int(kept.data.rows**0.5)), 0.012, 2, decay=3)
    (loss,) = kept.trained([pilot], lambda network: held.loss(network, goal))
    constant = goal.constant_loss(held.data.row_numbers, problem.data.weights)
    return float(np.clip(loss / (constant + 1e-30), LEAST_NOISE, 1))


def _best_mixture(problem: Problem, candidates: list[Goal], noise: float, count: int) -> list[Goal]:
    """So many goals, with each at least once, by the held-out error of a trial network for each."""
    if problem.data.rows < LEAST_TRIAL_ROWS:
        return candidates
    kept, held = _sampled(problem, TRIAL_ROWS)
    trials = kept.trained([_member(EFFORTS["fast"], kept, goal, noise) for goal in candidates])
    (targets, weights), rows = held.data.chosen(), problem.data.features[held.data.row_numbers]
    predictions = np.array([trial.predict(rows, None, problem.device, problem.threads)[0] for trial in trials])
    errors = (predictions - targets) / trials[0].statistics["targets"].spread
    products = np.einsum("irt,jrt->ij", errors, errors if weights is None else errors * weights[:, None])
    each = range(len(candidates))
    mixtures = ((*each, *more) for more in itertools.combinations_with_replacement(each, count - len(each)))
    return [candidates[index] for index in min(mixtures, key=lambda mixture: products[np.ix_(mixture, mixture)].sum())]


def _member(effort: Effort, problem: Problem, goal: Goal, unexplained: float) -> Member:
    count, encoding = problem.data.rows, problem.encoder.encoding
    is_number = goal.targets.ndim == 2
    noise, rows, cells = unexplained / USUAL_NOISE, count / USUAL_ROWS, encoding.cells / USUAL_CELLS
    classes = 1.0 if is_number else len(goal.constant) / 2
    longer, faster, sparser = GOAL_FACTORS[str(goal.loss.formula)] if is_number else (1.0, 1.0, 1.0)

    first = _width(56 * effort.width * noise**-0.2 * cells**0.1 * classes**0.5)
    second = _width(64 * effort.width * noise**-0.1 * cells**-0.2 * classes**0.12)
    batch_rows = round(np.clip(140 * effort.batch_rows * rows**0.45, 8, 1024))
    epochs = 16.5 * longer * noise**-0.45 * rows**-0.17 * np.clip(cells, 0.5, 8) ** -0.4
    epochs *= (1.4 * noise**-0.2 * min(rows, 8) ** 0.17 * min(classes, 16) ** (0.25 * (noise < 1))) ** effort.patience
    # Multiply-adds for a row, where a cell's look-ups count as 3 and a weight's update as 7.
    work = first * (3.3 * encoding.cells + second + 7 * encoding.inputs / batch_rows) + second * len(goal.constant)
    affordable = effort.work * classes**1.5 * (1.6e9 / count + 3e4 + 1.5e3 * encoding.cells) / work
    rate = 0.0072 * faster * noise**-0.25 * min(rows, 16) ** 0.15 * min(classes, 16) ** 0.28
    l1 = 1.55 * sparser * noise**1.15 * cells**0.18
    dropout = (0.85 if is_number else 1) * rows**-0.17
    dropouts = min(0.5, 0.14 * dropout * noise**0.9), min(0.5, 0.09 * dropout * noise**1.5)
    decay = (1.0 if is_number else 1.7) * min(rows, 8) ** 0.12
    return Member(goal, (first, second), max(2, round(min(epochs, affordable))), batch_rows, rate, l1, dropouts, decay)


def _width(units: float) -> int:
    return LANES * round(np.clip(units / LANES, 2, 16))
