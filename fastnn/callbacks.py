"""Ready-made callbacks for `Trainer.fit`."""

from dataclasses import dataclass

from ._arguments import count, settle
from ._backends.group import Group
from .history import Epoch
from .storage import PathLike


@dataclass(frozen=True)
class Checkpoint:
    """Saves the trainer to `path` whenever its `epochs_trained` is a multiple of `every`. Only rank 0 writes."""

    path: PathLike
    every: int = 1

    def __post_init__(self) -> None:
        settle(self, every=count("every", self.every))

    def __call__(self, epoch: Epoch) -> None:
        if epoch.trainer.epochs_trained % self.every == 0 and Group(epoch.trainer.comm).rank == 0:
            epoch.trainer.save(self.path)
