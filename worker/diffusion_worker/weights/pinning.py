"""Moves parcels into pinned memory while the budget and the driver allow. The rest are staged."""

import ctypes
from contextlib import ExitStack, suppress

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.platforms.base import PinError, Platform
from diffusion_worker.weights.parcel import Parcel


class Pinner:
    def __init__(self, platform: Platform, budget: int | None, undo: ExitStack) -> None:
        self._platform, self._budget, self._undo = platform, budget, undo
        self._pinned = 0
        self._refusal: str | None = None
        self._staged: dict[tuple[Reason, str], int] = {}

    def pin(self, parcel: Parcel, component: str) -> None:
        reason = Reason.PINNING_FAILED
        if self._budget is not None and self._pinned + parcel.size > self._budget:
            reason = Reason.PIN_BUDGET_EXCEEDED
        elif self._refusal is None:  # A driver that refused once is not asked again.
            try:
                parcel.move_to(self._platform.pinned(parcel.size, self._undo))
                self._pinned += parcel.size
                return_freed_memory()
                return
            except (PinError, OSError) as error:
                self._refusal = str(error)
        self._staged[reason, component] = self._staged.get((reason, component), 0) + parcel.size

    def fallbacks(self) -> list[Failure]:
        causes = {
            Reason.PIN_BUDGET_EXCEEDED: f"the budget for pinning is {self._budget} bytes",
            Reason.PINNING_FAILED: f"after {self._pinned} bytes the driver said: {self._refusal}",
        }
        return [
            Failure(reason, f"{size} bytes of {component} are staged: {causes[reason]}.", component)
            for (reason, component), size in self._staged.items()
        ]


def return_freed_memory() -> None:
    """glibc keeps freed tensors in its heap, where they would count as a second copy of the weights."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)
