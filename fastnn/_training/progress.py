"""The progress bar."""

import sys
import time
from typing import Any

QUIET_SECONDS = 1.0
FORMAT = "{percentage:3.0f}%|{bar}| {n:.1f}/{total} {unit} [{elapsed}<{remaining}{postfix}]"


class Progress:
    """Shown if `wanted`; or, if that is None, once the work has run long in a terminal or a notebook."""

    def __init__(self, total: int, unit: str, wanted: bool | None) -> None:
        self._total, self._unit = total, unit
        self.enabled = _watched() if wanted is None else wanted
        self._due = time.monotonic() + (0 if wanted else QUIET_SECONDS)
        self._bar: Any = None

    def is_due(self) -> bool:
        return self.enabled and time.monotonic() >= self._due

    def show(self, done: float, **figures: float | None) -> None:
        if not self.is_due():
            return
        if self._bar is None:
            from tqdm import tqdm  # most fits end before they need it

            self._bar = tqdm(total=self._total, initial=done, unit=self._unit, bar_format=FORMAT, miniters=0)
        if figures:
            self._bar.set_postfix({name: x for name, x in figures.items() if x is not None}, refresh=False)
        self._bar.n = done
        self._bar.update(0)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


def _watched() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
