"""One percentage for all the downloads of a start."""

import threading
from collections.abc import Hashable

from diffusion_worker.sources.base import Progress

_LORAS_SHARE = 0.1  # Beside a share of 1 for the model, and for each other source of its parts.


class OverallProgress:
    """It never falls. A part's size is not known before its turn, so each part has a fixed share."""

    def __init__(self, progress: Progress, models: int, loras: int) -> None:
        self._progress, self._lock, self._last = progress, threading.Lock(), -1
        self._lora_share = _LORAS_SHARE / max(loras, 1)
        self._of_the_spec = self._total = models + self._lora_share * loras
        self._done: dict[Hashable, float] = {}

    def expect_linked(self, count: int) -> None:
        """Make room for the parts that only the model's index names."""
        with self._lock:
            self._total = self._of_the_spec + count

    def advance(self, part: Hashable, is_lora: bool, percent: int) -> None:
        share = self._lora_share if is_lora else 1
        with self._lock:
            self._done[part] = max(self._done.get(part, 0), share * percent)
            if (overall := int(sum(self._done.values()) / self._total + 1e-6)) > self._last:
                self._last = overall
                self._progress(overall)
