"""What `Trainer.evaluate` reports."""

import numpy as np

from fastnn_kernels.plan.stages import Objective

from ._backends.protocol import Dataset
from ._data.columns import summarize
from ._data.targets import class_labels
from .network import Network

BLOCK_OUTPUTS = 1 << 21


def classifies(loss: str, last_activation: str) -> bool:
    return loss in ("cross_entropy", "binary_cross_entropy") or last_activation == "threshold"


def evaluate(
    network: Network, data: Dataset, objective: Objective, device: str, threads: int | None, last_activation: str
) -> dict[str, float]:
    assert data.targets is not None
    backend = network.backend(device)
    kind = objective.formula
    is_classifier = classifies(kind, last_activation)
    loss, correct, squared_errors, log_factorials = 0.0, 0.0, np.zeros(network.outputs), 0.0

    session = None
    block_rows = max(1, BLOCK_OUTPUTS // network.outputs)
    for start in range(0, data.rows, block_rows):
        rows = np.arange(start, min(start + block_rows, data.rows))
        rows = rows if data.subset is None else data.subset[rows]
        depth = len(network.layout.stages)
        session = backend.open(data._replace(subset=rows), session)
        outputs, block_loss = session.infer(depth, objective, threads)
        targets = data.targets[rows]
        loss += block_loss * len(rows) / data.rows
        if kind == "cross_entropy":
            correct += np.count_nonzero(outputs.argmax(1) == class_labels(targets))
        elif is_classifier:
            correct += np.count_nonzero((outputs >= 0.5) == (targets >= 0.5)) / network.outputs
        else:
            errors = np.subtract(outputs, targets, dtype=np.float64)
            squared_errors += np.einsum("ij,ij->j", errors, errors)
        if kind == "poisson":
            from scipy.special import gammaln  # slow to import

            log_factorials += gammaln(targets.astype(np.float64) + 1).sum()

    if not np.isfinite(loss):
        raise ValueError(f"the loss is {loss}: these rows overflow {network.layout.dtype} inside the network")
    figures = {"loss": loss + network.penalty(backend)}
    if is_classifier:
        figures["accuracy"] = correct / data.rows
    else:
        figures["r2"] = r2(squared_errors / data.rows, summarize(data.targets, data.subset).variance)
    if objective.from_logits:
        figures["log_likelihood"] = -loss / objective.output_weight - log_factorials / data.rows
    return {name: float(figure) for name, figure in figures.items()}


def r2(mean_squared_errors: np.ndarray, variances: np.ndarray) -> float:
    """Averaged over the outputs. A constant target scores 1 if it is met exactly, and 0 if not."""
    unexplained = np.divide(mean_squared_errors, variances, out=np.sign(mean_squared_errors), where=variances > 0)
    return float(1 - unexplained.mean())
