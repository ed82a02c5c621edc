"""Runs requests on one lane of a rank, and tells a failed request from a failed worker."""

import logging
import traceback
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from diffusion_api.fields import as_size
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker import turns
from diffusion_worker.acceleration.compilation import CompileError
from diffusion_worker.acceleration.shared_passes.separate import RunSeparately, Separate
from diffusion_worker.acceleration.shared_passes.sharing import PassSharing
from diffusion_worker.acceleration.step_cache import StepCache, failed_warm_up
from diffusion_worker.config import WorkerConfig
from diffusion_worker.hooks import HookOrder, Method, wrap_model
from diffusion_worker.host.file_watch import FileWatch
from diffusion_worker.lora.manager import LoraManager
from diffusion_worker.media.values import VideoWithSound
from diffusion_worker.offload.manager import OffloadManager
from diffusion_worker.pipelines import batches, blame, vae_tiling
from diffusion_worker.pipelines.caller import Call, PipelineCaller
from diffusion_worker.pipelines.outputs import Output
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.errors import is_broken_collective, is_out_of_memory
from diffusion_worker.rank.request_room import Loan, RequestRoom
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.capabilities import PipelineCapabilities
from diffusion_worker.requests.params import LoraChoice, RequestParams, default_loras

log = logging.getLogger(__name__)
Scope = Callable[[RequestParams], AbstractContextManager[object]]  # Makes a context for one call.


def _no_room_for_loras(size: int) -> RequestError:
    message = (
        f"lora names LoRAs that take {as_size(size)} more than the worker has planned for, and its GPU has "
        "no room for this request beside them. Name fewer LoRAs, or ask for a smaller size or fewer frames."
    )
    return RequestError(400, message, "lora", Reason.DEVICE_OUT_OF_MEMORY.value)


class PipelineRunner:
    """One lane's pipeline, with offload enabled. `warm_up` or `warm_up_like` must come before any request."""

    loras: LoraManager  # The assembler sets it.

    def __init__(
        self,
        caller: PipelineCaller,
        offload: OffloadManager,
        sharing: PassSharing,
        platform: Platform,
        watch: FileWatch,
        undo: ExitStack,
        lane: int,
    ) -> None:
        self.caller, self.offload, self.sharing, self.watch = caller, offload, sharing, watch
        self.pipeline, self.dits, self.progress = caller.pipeline, caller.dits, caller.progress
        self.on_step: Callable[[], None] = lambda: None
        self.on_part: Callable[[], None] = lambda: None  # Called as a VAE begins a tile or some frames.
        self.warnings: list[str] = []  # What the client of the latest request should be told.
        self.cache: StepCache | None = None
        # Under a memory budget, compute must run inside this context, so that its memory is counted.
        self.counting: Callable[[], AbstractContextManager[object]] = nullcontext
        self.scopes: list[Scope] = []
        self.largest_loras: tuple[LoraChoice, ...] = ()  # The stack that takes the most device memory.
        self.room: RequestRoom | None = None  # Set if large requests may evict resident blocks.
        self.reruns = 0  # Requests that ran out of memory, and ran again with more.
        self.warmup_skipped: Failure | None = None  # Set if no warm-up worked.
        self.dits_run: set[int] = set()  # The indices of the DiTs that the latest request called.
        self._platform, self._lane = platform, lane
        # Not every pipeline has a callback for steps, but each calls its DiT.
        for index, dit in enumerate(self.dits):
            wrap_model(dit, "forward", HookOrder.REPORT_STEP, partial(self._reporting_steps, index), undo)
        # A language model that rewrites the prompt is called for each token, which may take minutes in all.
        writers = [
            part
            for name, part in self.pipeline.components.items()
            if "text_encoder" not in name and isinstance(part, torch.nn.Module) and hasattr(part, "generate")
        ]
        for part in (*vae_tiling.encoders_and_decoders(self.pipeline), *writers):
            undo.enter_context(part.register_forward_pre_hook(lambda *_: self.on_part()))

    def warm_up(
        self, config: WorkerConfig, on_lane: Callable[[Callable[[], Any]], Any]
    ) -> PipelineCapabilities:
        """Run the pipeline, to find which inputs it needs and what it can make. `on_lane` computes."""

        def run(call: Call) -> Output:
            with turns.giving_way():
                pass  # The requests that wait run now.
            output: Output = on_lane(partial(self._call, call))
            return output

        # Under a budget, the default size may fit only once the VAE is tiled, which is decided later.
        small_first = config.measures_memory
        result = self.caller.warm_up(
            config.serving, default_loras(config.model.loras), small_first, run, self._check_device
        )
        if result.error and self.cache:  # A step cache is used only if a warm-up has worked with it.
            raise failed_warm_up(result.error)
        if result.error:
            message = f"No guess at a request suited {self.caller.adapter.name}: {result.error[:800]}"
            self.warmup_skipped = Failure(Reason.WARMUP_SKIPPED, message)
        if self.cache:
            on_lane(partial(self._prove, self.cache))
        return result.capabilities

    def _prove(self, cache: StepCache) -> None:
        with self.counting():
            cache.prove()
        self.offload.finish()

    def warm_up_like(self, first: "PipelineRunner") -> None:
        """Take over what the first lane's warm-up has learnt, and repeat the request that worked there."""
        proven = self.caller.warm_up_like(first.caller)
        if self.cache:
            self.cache.trust()
        if proven:
            self.run_unchecked(proven)

    def run(self, params: RequestParams) -> NDArray[np.uint8] | VideoWithSound:
        """Run one request. Raises RequestError if the worker can go on, and Failure if it cannot."""
        self.watch.check()
        self.warnings.clear()
        try:
            return self._make(params)
        except Exception as error:
            if isinstance(error, Failure) and not isinstance(error, CompileError):
                raise
            outcome = error if isinstance(error, RequestError) else self._to_request_error(error, params)
        # The traceback's frames hold activations. They can be freed only here, outside the `except` block.
        outcome.__traceback__ = outcome.__cause__ = outcome.__context__ = None
        self._platform.release_cached()
        raise outcome

    def _make(self, params: RequestParams) -> NDArray[np.uint8] | VideoWithSound:
        call = self.caller.prepare(params)
        output = self._call(call)
        self.watch.check()
        self.warnings += self.caller.warnings(call)
        return self.caller.finish(call, output)

    def run_unchecked(self, params: RequestParams) -> NDArray[Any]:
        """The pipeline's own output, unchecked, as [image or frame, height, width, channel]."""
        return self._call(self.caller.prepare_trial(params)).pixels

    def forget_trial(self) -> None:
        """Empty the caches, so that a trial neither shortens the next one nor shows in the report."""
        if self.caller.prompts:
            self.caller.prompts.embeddings.clear()
        if self.cache:
            self.cache.cached_passes = 0
        self.sharing.shared_passes = self.sharing.wasted_passes = 0

    def counters(self) -> dict[str, float]:
        return {"reruns": self.reruns}

    def _check_device(self, error: Exception) -> None:
        """Raise a Failure if the device or the collectives no longer work after this error."""
        if is_broken_collective(error):
            raise Failure(Reason.RANK_DIED, f"A rank has lost its connection to another: {describe(error)}")
        self._platform.note_error(error)
        try:
            self._platform.check()
        except Exception as lost:
            raise Failure(Reason.DEVICE_LOST, f"{self._platform.device_name}: {describe(lost)}") from None

    def _to_request_error(self, error: Exception, params: RequestParams) -> RequestError:
        """Log an error, even if it is blamed on the request. Raises a Failure if the rank cannot go on."""
        # The error's text may quote the prompt, so only the client gets it.
        log.error(
            "A request failed with %s\n%s",
            type(error).__name__,
            "".join(traceback.format_tb(error.__traceback__)),
        )
        self._check_device(error)
        if self.room and is_out_of_memory(error) and not self._platform.memory().has_neighbours():
            message = (
                "This request is too large for the worker's GPU. Ask for a smaller size or fewer frames, or "
                "send fewer or smaller files. /v1/models gives the largest size that is expected to fit."
            )
            return RequestError(400, message, "size", Reason.DEVICE_OUT_OF_MEMORY.value)
        return blame.to_request_error(error, params)

    def _call(self, call: Call) -> Output:
        """Read the request's LoRAs while the other lanes run, and then call the pipeline."""
        with self.loras.taken(call.params) as stack:
            room = self.room and replace(
                self.room, unplanned=stack.unplanned_bytes, has_further_files=call.has_further_files
            )
            self.dits_run.clear()
            try:
                output = self._call_within(replace(call, params=stack.params), room)
                self.loras.warn_of_idle_dits([d for n, d in enumerate(self.dits) if n not in self.dits_run])
                return output
            except RuntimeError as error:
                if not (stack.unplanned_bytes and is_out_of_memory(error)):
                    raise
                self._check_device(error)
        raise _no_room_for_loras(stack.unplanned_bytes)

    def _call_within(self, call: Call, room: RequestRoom | None) -> Output:
        """Call the pipeline, and again if its error asks for a setting or if it needs more room."""
        interleaver, pool, alone = self.offload.interleaver, self.offload.pool, False
        size = room and self.caller.size_of(call, room.cost.measured)
        loans = iter(room.loans_for(size) if room and size else [Loan()])
        need = room.bytes_for(size) if room and size else None
        loan = next(loans)
        separately: Separate | None = None
        while True:
            borrows = loan.size > 0 or pool.has_evicted
            try:
                with (
                    interleaver.turn(self._lane, alone or borrows),
                    pool.lending(loan.size) if borrows else nullcontext(),
                ):
                    pool.prepare(need)
                    return batches.join(
                        [self._call_once(*part, separately) for part in self.caller.batches(call, loan.batch)]
                    )
            except RunSeparately as failed:
                log.warning("A request will run again, with its guidance passes apart. %s", failed.reason)
                separately = failed.reason
                self.reruns += separately is Separate.OUT_OF_MEMORY
            except RuntimeError as error:
                if not is_out_of_memory(error):
                    if not self.caller.adjust_for(call, error):
                        raise
                    continue
                if need is not None and pool.has_company:
                    need = None
                elif interleaver.had_company(self._lane):
                    alone = True
                elif larger := next(loans, None):
                    loan = larger
                else:
                    raise
                log.warning("A request ran out of device memory, and will run again with more")
                self.reruns += 1

    def _call_once(self, call: Call, generator: torch.Generator, separately: Separate | None) -> Output:
        try:
            with torch.no_grad(), self.counting(), ExitStack() as scopes:
                for scope in self.scopes:
                    scopes.enter_context(scope(call.params))
                scopes.enter_context(
                    self.sharing.around(lambda: self.progress.step, separately, call.may_guide)
                )
                return self.caller.call(call, generator)
        finally:
            self.offload.finish()
            if self.cache:
                self.cache.finish()

    def _reporting_steps(self, index: int, forward: Method) -> Method:
        def step(*args: Any, **kwargs: Any) -> Any:
            self.progress.before_call()
            self.on_step()
            self.dits_run.add(index)
            return forward(*args, **kwargs)

        return step
