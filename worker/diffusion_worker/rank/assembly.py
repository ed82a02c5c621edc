"""Builds a pipeline that can run: loads the models, applies the spec's features, and enables offload."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_worker import turns
from diffusion_worker.acceleration import attention, tensor_parallel
from diffusion_worker.acceleration.compilation import Compiler
from diffusion_worker.acceleration.context_parallel import TokenSplit
from diffusion_worker.acceleration.shared_operands import SharedOperands
from diffusion_worker.acceleration.shared_passes.separate import reason_against
from diffusion_worker.acceleration.shared_passes.sharing import PassSharing
from diffusion_worker.acceleration.step_cache import StepCache
from diffusion_worker.config import WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.host.file_watch import FileWatch
from diffusion_worker.lora.manager import LoraManager
from diffusion_worker.lora.model_loras import ModelLoras
from diffusion_worker.offload.backends import BACKENDS
from diffusion_worker.offload.manager import OffloadManager
from diffusion_worker.offload.pool import DevicePool
from diffusion_worker.pipelines import building, dtypes, vae_tiling
from diffusion_worker.pipelines.caller import PipelineCaller
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.pipelines.prompts.prompt_cache import Embeddings
from diffusion_worker.planner import residency
from diffusion_worker.planner.memory_plan import MemoryPlan
from diffusion_worker.planner.pool_estimate import loading_bytes
from diffusion_worker.platforms.errors import is_out_of_memory
from diffusion_worker.rank.attempts import Attempt
from diffusion_worker.rank.commons import Commons
from diffusion_worker.rank.kernels import QuantizedKernels
from diffusion_worker.rank.lanes import Lanes, LoadedPipeline
from diffusion_worker.rank.runner import PipelineRunner
from diffusion_worker.rank.store_identity import open_store
from diffusion_worker.sources.model_files import ModelFiles
from diffusion_worker.weights import loading
from diffusion_worker.weights.host.store import HostStore
from diffusion_worker.weights.host.tier import HostModel
from diffusion_worker.weights.quantized import fp8_products, quantization


class Assembler:
    """Loads one model into a rank's pool, once for each attempt."""

    def __init__(
        self,
        config: WorkerConfig,
        info: PipelineInfo,
        files: ModelFiles,
        pool: DevicePool,
        ranks: ParallelState,
        commons: Commons,
        host: HostModel | None,
        kernels: QuantizedKernels,
    ) -> None:
        self._commons, self._host, self._kernels = commons, host, kernels
        self.store: HostStore | None = None  # That of the latest attempt.
        self._config, self._info, self._files, self._pool, self._ranks = config, info, files, pool, ranks

    def assemble(self, attempt: Attempt, progress: Callable[[int], None], undo: ExitStack) -> Lanes:
        plan, config, platform = attempt.plan, self._config, self._pool.platform
        self.store = store = open_store(config, self._info, self._files, self._ranks)
        if config.quantization == "fp8-dynamic":
            with failing_as(Reason.FP8_UNSUPPORTED):
                fp8_products.check_device(platform)
        with failing_as(Reason.LOAD_FAILED), turns.giving_way():
            if host := self._host:
                undo.callback(turns.without_turn, host.release)
                components = self._info.components
                host.reserve(
                    loading_bytes(plan, components), [p for c in components for p in c.checkpoint.paths]
                )
            loras = ModelLoras(self._info, config, undo)
            first = self._load(plan, progress)
            copies = [first.light_copy(platform) for _ in range(1, config.serving.max_concurrent_requests)]
        loaded = [first, *copies]

        # These features wrap `forward`, in the order of `hooks.HookOrder`.
        with failing_as(Reason.BACKEND_FAILED):
            self._kernels.prove(first.models.items())
            operands = SharedOperands(platform, config.memory_budget, self._pool.interleaver)
            compiler = self._compiler_for(attempt)
            features = [
                self._wrap_under_offload(attempt, each.models, n, operands, compiler, undo)
                for n, each in enumerate(loaded)
            ]
            offload = OffloadManager(
                first.models,
                plan.placements,
                self._pool,
                pin=config.pinning.enabled and (attempt.can_finalize or not attempt.on_trial),
                pin_budget=config.pinning.cap,
                slots=plan.slots,
                pin_later=attempt.on_trial
                and attempt.can_finalize
                and (attempt.may_compress or bool(residency.open_to_residents(plan))),
                copies=[each.models for each in copies],
                parallel_state=self._ranks,
                store=store,
                host=self._host,
            )
            undo.callback(offload.close)
            watch = FileWatch(self._mapped_files(offload), store.mapped if store else ())
            undo.callback(watch.close)
            runners = []
            for lane, (each, (cache, split, sharing)) in enumerate(zip(loaded, features, strict=True)):
                dits = list(_dits(plan, each.models).values())
                tokens = config.serving.limits.max_prompt_tokens
                caller = PipelineCaller(
                    self._info.adapter, each.pipeline, dits, platform.device, tokens, undo
                )
                sharing.attach(offload.streams)
                if cache:
                    cache.attach(each.pipeline, partial(getattr, caller.progress, "step"))
                dtypes.bridge_dtypes(each.models, self._info.components, undo)
                runners.append(
                    runner := PipelineRunner(caller, offload, sharing, platform, watch, undo, lane)
                )
                runner.cache, split.warnings = cache, runner.warnings
            lanes = Lanes(runners, self._commons, compiler)
            self._add_request_features(lanes, loaded, loras, undo)
            return lanes

    def finalize(self, plan: MemoryPlan, lanes: Lanes) -> None:
        """Give a warm pipeline its final ring and resident blocks, and pin what has waited for that."""
        with failing_as(Reason.BACKEND_FAILED):
            lanes.offload.finalize(plan.placements, plan.slots)
            lanes.runners[0].watch.keep_only(self._mapped_files(lanes.offload))

    def _load(self, plan: MemoryPlan, progress: Callable[[int], None]) -> LoadedPipeline:
        """Load the pipeline, and apply the features that change weights or settings."""
        config = self._config
        models = self._load_models(plan, progress)
        pipeline, dits = building.build_pipeline(self._info, models), _dits(plan, models)
        attention.set_backend(config.attention_backend, dits)
        for placement in (p for p in plan.placements if p.name in dits):
            tensor_parallel.shard(placement.name, dits[placement.name], self._ranks)
            quantization.quantize(
                dits[placement.name], placement.blocks, config.quantization, self._pool.platform
            )
        if config.model.vae_tiling:
            vae_tiling.enable(pipeline)
        return LoadedPipeline(pipeline, models)

    def _compiler_for(self, attempt: Attempt) -> Compiler | None:
        """None if this load never compiles. A member must not keep the others waiting during a request."""
        asked = self._config.compile
        may_compile = self._pool.platform.compiles_unasked if asked is None else asked
        if not may_compile or (attempt.on_trial and not attempt.can_finalize):
            return None
        return Compiler(on_demand=bool(asked) and not self._config.shares_device)

    def _wrap_under_offload(
        self,
        attempt: Attempt,
        models: Mapping[str, Any],
        lane: int,
        operands: SharedOperands,
        compiler: Compiler | None,
        undo: ExitStack,
    ) -> tuple[StepCache | None, TokenSplit, PassSharing]:
        plan, config = attempt.plan, self._config
        dits, blocks = _dits(plan, models), []
        for placement in (p for p in plan.placements if p.name in dits):
            dit = dits[placement.name]
            blocks += [dit.get_submodule(path) for path in placement.blocks] or [dit]
        if compiler:
            compiler.wrap(blocks, undo)
        cache = StepCache(config.cache, dits, blocks, undo) if attempt.use_step_cache else None
        split = TokenSplit(dits, self._ranks, self._pool.platform.device, undo)
        by_block = (p for p in plan.placements if p.name in dits and BACKENDS[p.mode].granularity == "block")
        moving = {p.name: [dits[p.name].get_submodule(path) for path in p.blocks] for p in by_block}
        sharing = PassSharing(
            dits,
            moving,
            cache,
            self._pool.platform,
            self._ranks,
            undo,
            lambda name: self._commons.thread(f"{name}-of-lane-{lane}"),
        )
        sharing.off = reason_against(config, attempt.use_step_cache)
        for name, own in moving.items():
            operands.attach(dits[name], own, sharing.blocks.passes, undo)
        return cache, split, sharing

    def _add_request_features(
        self,
        lanes: Lanes,
        loaded: Sequence[LoadedPipeline],
        loras: ModelLoras,
        undo: ExitStack,
    ) -> None:
        """Give each runner the contexts in which its requests run, and collect what counts for the report."""
        config, platform, embeddings = self._config, self._pool.platform, Embeddings(self._commons.embeddings)
        lockstep = self._ranks.lockstep
        undo.callback(embeddings.clear)
        lanes.counter_sources.append(embeddings.counters)
        for runner, each in zip(lanes.runners, loaded, strict=True):
            lanes.counter_sources.append(runner.sharing.counters)
            if runner.cache:
                lanes.counter_sources.append(runner.cache.counters)
            if config.cache.prompt_embeddings:
                runner.caller.cache_prompts(embeddings)
            runner.loras = LoraManager(
                loras, self._info, each.models, platform.upload, runner.warnings, lockstep
            )
            runner.scopes += [lambda _: lockstep.watching(), runner.loras.around]
            runner.largest_loras = loras.largest
            if config.measures_memory or config.accelerator.device_memory:
                runner.counting = platform.memory().counting

    def _load_models(self, plan: MemoryPlan, progress: Callable[[int], None]) -> dict[str, Any]:
        models, components = {}, self._info.components
        for done, component in enumerate(components):
            progress(100 * done // (len(components) + 1))
            mapped = component.name in plan.weight_plans
            models[component.name] = loading.load(component, "mapped" if mapped else "copied")
        return models

    def _mapped_files(self, offload: OffloadManager) -> list[Path]:
        """Every file that the running model still reads weights from."""
        mapped = [
            component for component in self._info.components if offload.reads_checkpoint(component.name)
        ]
        return [path for component in mapped for path in component.checkpoint.paths]


def _dits(plan: MemoryPlan, models: Mapping[str, Any]) -> dict[str, Any]:
    return {
        placement.name: models[placement.name] for placement in plan.placements if placement.role == "dit"
    }


@contextmanager
def failing_as(reason: Reason) -> Iterator[None]:
    """Turn any error that has no reason yet into a Failure with this one."""
    try:
        yield
    except Failure:
        raise
    except Exception as error:
        named = Reason.DEVICE_OUT_OF_MEMORY if is_out_of_memory(error) else reason
        raise Failure(named, describe(error)) from error
