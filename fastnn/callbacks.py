"""Ready-made callbacks for `Trainer.fit`."""

from typing import Any

from ._arguments import count, description, settle
from ._files.storage import PathLike, check_savable, writable
from ._ranks import Ranks
from .history import Epoch


@description
class Checkpoint:
    """Saves the trainer to `path` whenever its `epochs_trained` is a multiple of `every`. Only rank 0 writes.

    A fit with `patience`, or one that diverges, also saves as it ends, since it then goes back to better weights.
    """

    path: PathLike
    every: int = 1

    def __post_init__(self) -> None:
        settle(self, every=count("every", self.every))

    def __call__(self, epoch: Epoch) -> None:
        if epoch.trainer.epochs_trained % self.every == 0:
            self.went_back(epoch.trainer)

    def beginning(self, trainer: Any) -> None:
        if Ranks(trainer.comm).rank == 0:
            writable(self.path)
            check_savable(trainer.optimizer)

    def went_back(self, trainer: Any) -> None:
        if Ranks(trainer.comm).rank == 0:
            trainer.save(self.path)
