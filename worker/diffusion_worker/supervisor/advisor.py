"""Notices when recent requests were slowed by waiting for weights, and says which setting would help.

The advice changes only when a request ends, and only if the figures have moved a good deal. The operator
copies it into the resource's status, which therefore stays still while a worker is idle or steady.
"""

import math
import time
from collections import deque
from collections.abc import Callable
from typing import NamedTuple

from diffusion_api.fields import as_size
from diffusion_api.reasons import Reason
from diffusion_api.report import ComponentReport, Finding, Report
from diffusion_worker.config import WorkerConfig

_REQUESTS = 4  # How many count as recent.
_LARGE_SHARE, _NOTABLE_CHANGE = 0.25, 0.1  # Of the time for which requests ran.
_FAR_BELOW = 0.5
_MOST_CONCURRENT = 16


class _Totals(NamedTuple):
    """The counters at the end of a request."""

    busy_seconds: float
    stall_seconds: float
    link_seconds: float
    link_bytes: float
    encoder_bytes: float  # Those of the link's bytes that were for text encoders.
    evicted_blocks: float


class Advisor:
    """Compares the report's counters with the time for which the rank groups were busy."""

    def __init__(self, config: WorkerConfig, clock: Callable[[], float] = time.monotonic) -> None:
        self.advice: Finding | None = None
        self._config, self._clock = config, clock
        self._busy_since: dict[int, float] = {}
        self._busy_seconds = self._best_rate = self._advised_share = 0.0
        self._totals: deque[_Totals] = deque(maxlen=_REQUESTS + 1)

    def mark(self, rank_group: int, busy: bool) -> None:
        """Note whether a rank group is running a request now."""
        now = self._clock()
        self._busy_seconds += now - self._busy_since.pop(rank_group, now)
        if busy:
            self._busy_since[rank_group] = now

    def observe(self, report: Report, queued: bool = False) -> None:
        """Call this once the worker serves, and after each request. `queued` says whether others wait."""
        stalled = report.stall_seconds / self._config.parallel.layout.rank_group_size
        encoders = sum(part.streamed_bytes for part in report.components if part.role == "text_encoder")
        link = report.link_seconds, report.link_bytes
        self._totals.append(_Totals(self._busy_seconds, stalled, *link, encoders, report.evicted_blocks))
        recent = _Totals(*(new - old for new, old in zip(self._totals[-1], self._totals[0], strict=True)))
        if recent.busy_seconds <= 0 or recent.link_seconds <= 0:
            self.advice = None
            return
        share = min(recent.stall_seconds / recent.busy_seconds, 0.99)
        rate = recent.link_bytes / recent.link_seconds
        self._best_rate = max(self._best_rate, rate)
        # Evicted blocks are staged, which is slower than pinned copies on any link.
        is_slow = rate < _FAR_BELOW * self._best_rate and not recent.evicted_blocks
        reason = Reason.LINK_SLOW if is_slow else Reason.WAITING_FOR_WEIGHTS
        if (
            self.advice
            and self.advice.reason == reason
            and abs(share - self._advised_share) < _NOTABLE_CHANGE
        ):
            return
        self._advised_share = share
        if share < _LARGE_SHARE:
            self.advice = None
            return
        message = f"In recent requests, compute waited for weights for {share:.0%} of the time."
        if reason is Reason.LINK_SLOW:
            message += (
                f" The link moved {as_size(int(rate))} a second, and {as_size(int(self._best_rate))} earlier."
            )
            hint = _for_slow_link(report, _gain(min(share, 1 - rate / self._best_rate)))
        elif recent.evicted_blocks:
            hint = (
                "Large requests have evicted resident blocks. With more device memory, a smaller size or "
                f"fewer images, requests could be up to {_gain(share)}."
            )
        else:
            # An encoder computes so little that nearly all of its transfer is spent waiting.
            copying = recent.encoder_bytes / rate / self._config.parallel.layout.rank_group_size
            hint = self._for_waiting(report, share, min(share, copying / recent.busy_seconds), queued)
        self.advice = Finding(reason=reason.value, message=message, hint=hint)

    def _for_waiting(self, report: Report, all_waiting: float, for_encoders: float, queued: bool) -> str:
        config, share = self._config, all_waiting - for_encoders
        gain = _gain(share)
        streamed = [part for part in report.components if part.role == "dit" and part.placement == "streamed"]
        dit = max(streamed, key=_offloaded_bytes, default=None)
        if any(map(_is_staged, report.components)):
            setting = (
                "a higher resources.limits.memory" if config.pinning.enabled else "offload.pinMemory: true"
            )
            return (
                f"Weights are staged. Pin them with {setting}, to make requests up to {_gain(all_waiting)}."
            )
        if for_encoders > share:
            size = sum(_offloaded_bytes(part) for part in report.components if part.role == "text_encoder")
            return (
                f"Most of that is for the text encoders. offload.components: [dit] would make requests about "
                f"{_gain(for_encoders)}, for {as_size(size)} more of device memory. "
                "cache.promptEmbeddings does the same for repeated prompts."
            )
        if any(part.role == "dit" and part.placement == "gathered" for part in report.components):
            return (
                "Gathered blocks are never resident or compressed. If the device has room for most of the "
                f"DiT, offload.mode: auto without weightTransfer: allgather could make requests up to {gain}."
            )
        if not dit or not _offloaded_bytes(dit):
            return f"With more device memory for offload.mode: auto to fill, requests could be up to {gain}."
        memory = as_size(math.ceil(share * _offloaded_bytes(dit)))
        choice = config.offload_choices[-1]  # The one that streams, if there are several.
        if not config.measures_memory or choice.resident_layers is not None:
            count = dit.resident_blocks + math.ceil(share * (dit.blocks - dit.resident_blocks))
            hint = (
                f"offload.layerOptions.dit.residentLayers: {count} would make requests about {gain}, "
                f"for {memory} "
                "more of device memory. offload.mode: auto keeps as many blocks as fit."
            )
        else:
            place = "A device" if config.memory_budget is None else "An accelerator.memoryBudget"
            hint = f"{place} that is {memory} larger would make requests about {gain}."
            if config.quantization == "none" and not config.parallel.sharded:
                hint += (
                    " quantization: int8 changes images slightly, and could make them "
                    f"{_gain(min(share, 0.5))}."
                )
        return hint + self._other_ways(dit, share, queued)

    def _other_ways(self, dit: ComponentReport, share: float, queued: bool) -> str:
        """What would save copies of a streamed DiT without more device memory."""
        config, hint = self._config, ""
        layout, choice = config.parallel.layout, config.offload_choices[-1]
        may_gather = layout.context > 1 and (layout.data == 1 or config.cache.backend == "none")
        # No block stays resident under AllGather.
        gathered = (dit.weight_bytes - dit.non_block_bytes) / layout.weight_group_size
        if may_gather and (saved := min(share, 1 - gathered / _offloaded_bytes(dit))) > 0:
            hint += (
                " Each rank copies whole blocks. offload.layerOptions.dit.weightTransfer: allgather, with no "
                f"residentLayers, could make requests up to {_gain(saved)}."
            )
        if queued and not config.parallel.layout.splits_requests and not choice.allgather:
            lanes = min(math.ceil(config.serving.max_concurrent_requests / (1 - share)), _MOST_CONCURRENT)
            hint += (
                f" Requests are queuing, and serving.maxConcurrentRequests: {lanes} would share the copies."
            )
        return hint


def _for_slow_link(report: Report, gain: str) -> str:
    if any(map(_is_staged, report.components)):
        cause = (
            "Staged weights may have left the page cache. Pin them with offload.pinMemory and enough memory."
        )
    else:
        cause = (
            "Other pods may be using PCIe or the host's memory. Keep them apart with an affinity in "
            "podTemplate."
        )
    return f"{cause} At the earlier rate, requests would be about {gain}."


def _gain(share_saved: float) -> str:
    return f"{1 / (1 - share_saved):.1f} times as fast"


def _offloaded_bytes(part: ComponentReport) -> int:
    return part.weight_bytes - part.non_block_bytes - part.resident_bytes


def _is_staged(part: ComponentReport) -> bool:
    return part.placement in ("streamed", "turns") and 2 * part.pinned_bytes < _offloaded_bytes(part)
