"""Under `offload.mode: auto`, finds room on the device for a request that is larger than the measured one.

Such a request borrows the memory of resident blocks. If that is not enough for all of its images at once,
they are made in several batches. Activations are taken to grow in proportion to the pixels. That is on the
safe side for most models, since a part of them, such as the text encoder's, does not grow at all.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from diffusion_worker.media.values import RequestSize
from diffusion_worker.requests.capabilities import Capacity

MARGIN = 1.1  # On activations. It allows for other shapes of the same area, and for fragmentation.


class Phase(NamedTuple):
    """The peak of one part of a request."""

    weights: int  # Of the component that is on the device for just this part, if there is one.
    activations: int


@dataclass(frozen=True)
class RequestCost:
    """What a request takes while it runs, by its scale: its size as a multiple of the measured one's."""

    measured: RequestSize
    phases: tuple[Phase, ...]

    def scale_of(self, size: RequestSize) -> float:
        return math.prod(size) / math.prod(self.measured)

    def bytes_at(self, scale: float) -> int:
        return math.ceil(MARGIN * max(weights + scale * activations for weights, activations in self.phases))

    def largest_scale(self, room: int) -> float:
        """The largest scale that `room` bytes hold. The measured request is known to fit."""
        scales = ((room / MARGIN - weights) / max(1, activations) for weights, activations in self.phases)
        return max(1, min(scales))


class Loan(NamedTuple):
    """How a request is run."""

    size: int = 0  # The bytes that it borrows from the resident blocks.
    batch: int | None = None  # How many of its images are made at a time, if not all.


@dataclass(frozen=True)
class RequestRoom:
    """The device memory that requests have."""

    cost: RequestCost
    free: int  # With every resident block in its place.
    evictable: int
    may_rerun: bool  # False if ranks run a request together, since one alone may run out of memory.
    reserved: int = 0  # The part of `free` that the measured request takes on all lanes together.
    unplanned: int = 0  # What this request's LoRAs take beyond the measured one's.
    has_further_files: bool = False  # This request has references or other files that were not measured.

    def bytes_for(self, size: RequestSize) -> int:
        """What other models must leave free for a request. A smaller one's encoders may take no less."""
        larger = max(0, self.cost.bytes_at(self.cost.scale_of(size)) - self.cost.bytes_at(1))
        return self.reserved + self.unplanned + larger

    def loans_for(self, size: RequestSize) -> list[Loan]:
        """What the request is expected to need, and then all that there is, in case that runs out."""
        one = self.cost.scale_of(size._replace(images=1))
        free = self.free - self.unplanned
        batch = max(1, min(size.images, int(self.cost.largest_scale(free + self.evictable) / one)))
        is_measured = one * batch <= 1 and not self.unplanned
        shortfall = 0 if is_measured else self.cost.bytes_at(max(1, one * batch)) - free
        expected, most = Loan(max(0, min(shortfall, self.evictable)), batch), Loan(self.evictable, 1)
        if self.has_further_files and not self.may_rerun:
            return [most]
        return [expected, most] if self.may_rerun and expected != most else [expected]

    @property
    def capacity(self) -> Capacity:
        return Capacity(self.cost.measured, self.cost.largest_scale(self.free + self.evictable))
