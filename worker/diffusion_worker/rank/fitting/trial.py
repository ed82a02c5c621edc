"""A trial: measures a warm pipeline's largest request, and gives up what it must for that to fit."""

from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from diffusion_worker.acceleration.shared_passes.separate import Separate
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.offload.pool import DevicePool
from diffusion_worker.pipelines import vae_tiling
from diffusion_worker.rank.attempts import Attempt
from diffusion_worker.rank.commons import Commons
from diffusion_worker.rank.fitting.device_limit import DeviceLimit
from diffusion_worker.rank.fitting.fit import Fit
from diffusion_worker.rank.fitting.lost_trials import LostTrials, TrialLost
from diffusion_worker.rank.fitting.memory_profiler import MemoryProfile, MemoryProfiler
from diffusion_worker.rank.lanes import Lanes
from diffusion_worker.requests.capabilities import PipelineCapabilities


@dataclass(frozen=True)
class TrialRun:
    """The trial of one loaded placement. It leaves the lanes set up as they were last measured."""

    lanes: Lanes
    capabilities: PipelineCapabilities
    profiler: MemoryProfiler
    limit: DeviceLimit
    ranks: ParallelState
    commons: Commons
    lost: LostTrials

    def measure(self, attempt: Attempt, pool: DevicePool) -> Fit | None:
        """Measure the largest request. If it does not fit, see whether tiling the VAE helps."""
        profile, tiled_vae, config = self._profile(is_tiled=False), False, attempt.plan.config
        may_tile = config.allows_fallbacks and not config.model.vae_tiling and attempt.is_last_resort
        may_tile &= not attempt.plan.is_compressed  # Plain blocks free memory too, and change no image.
        if not (profile and profile.need <= self.limit.size) and may_tile and _tile_vae(self.lanes):
            tiled = self._profile(is_tiled=True)
            if tiled and (not profile or tiled.need < profile.need):
                profile, tiled_vae = tiled, True
        evictable = min(self.ranks.all_gather_object(pool.evictable_bytes))
        if not profile:
            return None
        shares = self.lanes.runners[0].sharing.off is not Separate.NO_ROOM
        return Fit(attempt.plan, profile, tiled_vae, shares, self.capabilities.video, evictable)

    def _profile(self, is_tiled: bool) -> MemoryProfile | None:
        """Measure with the guidance passes side by side. If that does not fit, they run separately."""
        runner = self.lanes.runners[0]

        def measure(has_room_to_share: bool) -> MemoryProfile | None:
            _set_room_to_share(self.lanes, has_room_to_share)
            with suppress(TrialLost), self.lost.trying(is_tiled, has_room_to_share):
                return self.commons.on_lane(0, partial(self.profiler.measure, runner, self.capabilities))
            return None

        profile = measure(has_room_to_share=True)
        sharing = runner.sharing
        if not sharing.is_on and self.ranks.layout.splits_requests:
            # A request that evicts blocks would share unmeasured, and these ranks cannot run it again.
            _set_room_to_share(self.lanes, False)
        if not sharing.is_on or (profile and (profile.need <= self.limit.size or sharing.most_passes == 1)):
            return profile
        return measure(has_room_to_share=False)


def set_up_as_measured(lanes: Lanes, fit: Fit | None) -> None:
    """Have newly loaded lanes give up what an earlier trial did."""
    if fit and fit.tiled_vae:
        _tile_vae(lanes)
    _set_room_to_share(lanes, not fit or fit.has_room_to_share)


def _tile_vae(lanes: Lanes) -> bool:
    return all(vae_tiling.enable(runner.pipeline) for runner in lanes.runners)


def _set_room_to_share(lanes: Lanes, has_room: bool) -> None:
    for sharing in (runner.sharing for runner in lanes.runners):
        if sharing.off in (None, Separate.NO_ROOM):
            sharing.off = None if has_room else Separate.NO_ROOM
