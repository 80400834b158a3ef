"""Accuracy and R², for `evaluate`, the searches and the estimators."""

import numpy as np

from ._backends.protocol import Dataset
from ._data.columns import summarize
from ._data.targets import class_labels
from ._network import Network
from .losses import Loss, Task

BLOCK_OUTPUTS = 1 << 21


def default_name(task: Task) -> str:
    return "r2" if task == Task.REGRESSION else "accuracy"


def classes(table: np.ndarray, task: Task) -> np.ndarray:
    """From outputs or targets: each row's class; or, where a row can have several, its row of 0 and 1."""
    return (table >= 0.5).astype(np.int32) if task == Task.BINARY and table.shape[1] > 1 else class_labels(table)


def accuracy(
    outputs: np.ndarray, targets: np.ndarray, task: Task, weights: np.ndarray | None = None, *, whole_rows: bool = False
) -> float:
    """With `whole_rows`, a row of several labels counts only if all are right."""
    right = classes(outputs, task) == classes(targets, task)
    if right.ndim == 2:
        right = right.all(1) if whole_rows else right.mean(1)
    return float(right.sum() / len(right) if weights is None else np.average(right, weights=weights))


def mean_squares(values: np.ndarray, guesses: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Of each column's errors."""
    with np.errstate(over="ignore"):
        errors = np.subtract(values, guesses, dtype=np.float64)
        squares = np.einsum("ij,ij->j", errors, errors if weights is None else errors * weights[:, None])
    return squares / (len(errors) if weights is None else weights.sum(dtype=np.float64))


def r2(mean_squared_errors: np.ndarray, variances: np.ndarray) -> float:
    """Averaged over the outputs. A constant target scores 1 if it is met exactly, and 0 if not."""
    unexplained = np.divide(mean_squared_errors, variances, out=np.sign(mean_squared_errors), where=variances > 0)
    return float(1 - unexplained.mean())


def score(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray | None, task: Task, *, whole_rows: bool = False
) -> float:
    """What `default_name` names."""
    if task != Task.REGRESSION:
        return accuracy(outputs, targets, task, weights, whole_rows=whole_rows)
    spread = np.subtract(targets, targets[0], dtype=np.float64)  # so that a constant column is exactly so
    return r2(mean_squares(outputs, targets, weights), mean_squares(spread, np.average(spread, 0, weights), weights))


def evaluate(network: Network, data: Dataset, loss: Loss, device: str, threads: int | None) -> dict[str, float]:
    """A block of rows at a time, so that the outputs need little memory."""
    architecture, backend, session = network.architecture, network.backend(device), None
    objective, block_rows = loss.objective(architecture.outputs), max(1, BLOCK_OUTPUTS // architecture.outputs)
    mean_loss, right, squares, log_factorials = 0.0, 0.0, np.zeros(architecture.outputs), 0.0
    for start in range(0, data.rows, block_rows):
        rows = np.arange(start, min(start + block_rows, data.rows))
        session, share = backend.open(data._replace(subset=rows), session), len(rows) / data.rows
        outputs, block_loss = session.infer(architecture.inference.output, objective, threads)
        targets, mean_loss = data.targets[rows], mean_loss + share * block_loss
        if loss.task == Task.REGRESSION:
            squares += share * mean_squares(outputs, targets) if loss.predicts_targets(architecture.outputs) else 0
        else:
            right += accuracy(outputs, targets, loss.task) * len(rows)
        if loss.counts:
            from scipy.special import gammaln  # slow to import

            log_factorials += gammaln(targets.astype(np.float64) + 1).sum() / data.rows

    if not np.isfinite(mean_loss):
        raise ValueError(f"the loss is {mean_loss}: these rows overflow {architecture.dtype} inside the network")
    figures = {"loss": mean_loss + backend.penalty()}
    if loss.task != Task.REGRESSION:
        figures["accuracy"] = round(right * architecture.outputs) / architecture.outputs / data.rows
    elif loss.predicts_targets(architecture.outputs):
        figures["r2"] = r2(squares, summarize(data.targets).variance)
    if loss.link:
        figures["log_likelihood"] = -mean_loss / objective.output_weight - log_factorials
    return {name: float(figure) for name, figure in figures.items()}
