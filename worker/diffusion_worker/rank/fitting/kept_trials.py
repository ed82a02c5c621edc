"""Keeps the outcome of each placement's trial in the start's record, and takes it from there."""

from dataclasses import dataclass, replace

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.offload.staging import STAGING_BYTES
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.errors import is_out_of_memory
from diffusion_worker.rank.attempts import Attempt
from diffusion_worker.rank.fitting.block_profiler import pinned_rate
from diffusion_worker.rank.fitting.device_limit import DeviceLimit
from diffusion_worker.rank.fitting.fit import Fit
from diffusion_worker.rank.fitting.memory_profiler import MemoryProfile
from diffusion_worker.rank.measurement_keys import digest, of_plan
from diffusion_worker.rank.measurements import Measurements
from diffusion_worker.requests.capabilities import PipelineCapabilities


@dataclass(frozen=True)
class Trial:
    """A `Fit` without its plan. It has no profile if the placement ran out of memory."""

    profile: MemoryProfile | None = None
    tiled_vae: bool = False
    has_room_to_share: bool = False
    makes_videos: bool = False
    evictable_bytes: int = 0
    context: int = 0  # What the driver held once the largest request had loaded its kernels.
    requests: str = ""  # A digest of what the warm-up had found, which decides the largest request.


class KeptTrials:
    """The trials under one limit. `keep` and `on_this_link` are collectives."""

    def __init__(
        self, measurements: Measurements, limit: DeviceLimit, platform: Platform, ranks: ParallelState
    ) -> None:
        self._measurements, self._limit, self._platform, self._ranks = measurements, limit, platform, ranks
        self._recalled = Trial()

    def recall(self, attempt: Attempt) -> Trial | None:
        self._recalled = (trial := self._measurements.recall("trial", Trial, self._key(attempt))) or Trial()
        return trial

    def fit_of(self, trial: Trial, attempt: Attempt) -> Fit | None:
        """The fit as it would be measured now. The driver may hold more than it did in that trial."""
        if not (profile := trial.profile):
            return None
        profile = replace(profile, need=profile.need + max(0, self._limit.context - trial.context))
        found = trial.tiled_vae, trial.has_room_to_share, trial.makes_videos, trial.evictable_bytes
        return Fit(attempt.plan, profile, *found, is_kept=True)

    def keep(self, attempt: Attempt, fit: Fit | None, capabilities: PipelineCapabilities | None) -> None:
        """Beside other processes, only a plain success is kept. They may have caused anything else."""
        is_plain = (
            fit and fit.has_room_to_share and not fit.tiled_vae and fit.profile.need <= self._limit.size
        )
        if self._limit.is_shared() and not is_plain:
            return
        trial = Trial()
        if fit and capabilities:
            found = fit.tiled_vae, fit.has_room_to_share, fit.makes_videos, fit.evictable_bytes
            trial = Trial(fit.profile, *found, self._limit.context, _requests_of(capabilities))
        self._measurements.keep("trial", trial, self._key(attempt))

    def on_this_link(self, fit: Fit) -> Fit:
        """Time the link again, which is quick. Nodes with the same device differ in it."""
        if not (timings := fit.profile.timings) or not fit.plan.config.pinning.enabled:
            return fit
        try:
            rate = pinned_rate(self._platform, min(STAGING_BYTES, fit.profile.activations))
        except RuntimeError as error:
            if not is_out_of_memory(error):  # Other models of a pool may fill the device.
                raise
            rate = 0
        rate = min(self._ranks.all_gather_object(rate)) or timings.link_rate
        return replace(fit, profile=replace(fit.profile, timings=replace(timings, link_rate=rate)))

    def adopt(self, capabilities: PipelineCapabilities | None) -> None:
        """Call after the warm-up. Raises a Failure unless the recalled trial ran the same requests."""
        if not capabilities or _requests_of(capabilities) != self._recalled.requests:
            raise Failure(Reason.WARMUP_FAILED, "The pipeline takes other requests than were measured.")
        self._limit.least_context = self._recalled.context

    def _key(self, attempt: Attempt) -> object:
        return [*subject_of(attempt), self._limit.size, self._limit.is_lifted]


def subject_of(attempt: Attempt) -> list[object]:
    """What tells one attempt's trial from another's."""
    known = attempt.known and (attempt.known.settings, attempt.known.distilled)
    return [of_plan(attempt.plan), known, (attempt.use_step_cache, attempt.is_last_resort)]


def _requests_of(capabilities: PipelineCapabilities) -> str:
    """What a warm-up learns, as against what the pipeline's class and configs declare."""
    found = capabilities
    sizes = found.default_size, found.only_size, found.size_step, found.frame_step, found.min_frames
    return digest([list(found.tasks), found.inputs, found.video, sizes])
