"""The cache backends first_block, mag_cache and cache_dit, which each implement a step cache."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import update_wrapper
from typing import Any

import torch
from diffusers import hooks

from diffusion_api.spec import CacheOptions
from diffusion_worker.acceleration import context_parallel
from diffusion_worker.compat import diffusers_compat

_ALWAYS = 1e9  # A threshold or a count that is too large ever to be reached.
Position = Callable[[], tuple[int, int]]  # Gives the index of the running step, and the number of steps.


def _given(**settings: object) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if value is not None}


class Backend(ABC):
    """A cache backend: the step cache of one DiT.

    The constructor does not change the DiT. It raises ValueError if the cache is known not to work on it.
    """

    def __init__(self, dit: Any, options: CacheOptions) -> None:
        self._dit, self._options = dit, options

    def install_under_offload(self) -> None:  # noqa: B027
        """Called before the offload hooks are added. A cache that replaces `forward` installs here."""

    def install_over_offload(self) -> None:  # noqa: B027
        """Called after the offload hooks are added.

        A cache that wraps each block installs here, so that a skipped block never reaches those hooks.
        """

    @abstractmethod
    def begin(self, position: Position, eager: bool) -> None:
        """Called before the DiT's first call in a request. An `eager` cache skips whenever it can."""

    @abstractmethod
    def before_call(self, step: int, branch: int) -> None:
        """Called before each call of the DiT.

        `step` counts from `begin`. `branch` counts the calls within a step, since guidance makes several.
        """

    @abstractmethod
    def forget(self) -> None:
        """Empty the cache."""


class Hooked(Backend):
    """A cache that diffusers implements with hooks on the blocks. It has a state for each branch."""

    def __init__(self, dit: Any, options: CacheOptions) -> None:
        super().__init__(dit, options)
        blocks = diffusers_compat.cacheable_blocks(dit)
        if len(blocks) < 2:
            raise ValueError("diffusers finds no list of blocks in it")
        for kind in {type(block) for block in blocks}:
            if not diffusers_compat.knows_block(kind):
                raise ValueError(f"diffusers does not know the inputs and outputs of {kind.__name__}")
        self._head: Any = blocks[0]

    @property
    def manager(self) -> Any:
        """What holds the states. The hooks of all blocks share it."""
        return diffusers_compat.only_hook(self._head).state_manager

    def before_call(self, step: int, branch: int) -> None:
        diffusers_compat.set_cache_context(self._dit, str(branch))  # Many pipelines set none.

    def forget(self) -> None:
        hooks.HookRegistry.check_if_exists_or_initialize(self._dit).reset_stateful_hooks()


class FirstBlock(Hooked):
    """diffusers' first-block cache: it skips the other blocks if the first one's residual barely changed."""

    def install_over_offload(self) -> None:
        self._config = hooks.FirstBlockCacheConfig(**_given(threshold=self._options.threshold))
        hooks.apply_first_block_cache(self._dit, self._config)
        diffusers_compat.decide_for_first_block(diffusers_compat.only_hook(self._head), _change_on_all_ranks)

    def begin(self, position: Position, eager: bool) -> None:
        hook = diffusers_compat.only_hook(self._head)
        hook.threshold = _ALWAYS if eager else self._config.threshold


def _change_on_all_ranks(residual: torch.Tensor, kept: torch.Tensor) -> float | None:
    """If a pass's tokens are split, the change over all of them. So each rank decides as a lone one would."""
    if not (split := context_parallel.current_pass()):
        return None
    sums = [each.abs().sum(dtype=torch.float32) for each in (residual - kept, kept)]
    change, size = split.summed(torch.stack(sums))
    return float(change / size)


class MagCache(Hooked):
    """diffusers' MagCache: it skips steps by a table of how the residual's magnitude changes at each step."""

    def __init__(self, dit: Any, options: CacheOptions) -> None:
        super().__init__(dit, options)
        if not options.mag_ratios and type(dit).__name__ != "FluxTransformer2DModel":
            raise ValueError("it needs this model's cache.options.magRatios")
        self._ratios = (
            torch.tensor(options.mag_ratios) if options.mag_ratios else diffusers_compat.flux_mag_ratios()
        )

    def install_over_offload(self) -> None:
        self._config = hooks.MagCacheConfig(mag_ratios=self._ratios)
        hooks.apply_mag_cache(self._dit, self._config)

    def begin(self, position: Position, eager: bool) -> None:
        step, steps = position()
        options, ratios = self._options, diffusers_compat.resample_mag_ratios(self._ratios, steps)[step:]
        settings = _given(
            threshold=_ALWAYS if eager else options.threshold,
            retention_ratio=0 if eager else options.retention_ratio,
            max_skip_steps=options.max_skip_steps,
        )
        fresh = hooks.MagCacheConfig(mag_ratios=ratios, num_inference_steps=len(ratios), **settings)
        vars(self._config).update(vars(fresh))  # Every hook holds this one object.


class CacheDit(Backend):
    """The DBCache of the cache-dit package.

    It tells guidance branches apart by counting calls. So it is switched on only after the first step has
    shown how many calls a step makes.
    """

    def __init__(self, dit: Any, options: CacheOptions) -> None:
        from diffusion_worker.compat import cache_dit_compat

        super().__init__(dit, options)
        if not (factory := cache_dit_compat.find_adapter(type(dit).__name__)):
            raise ValueError("cache-dit has no adapter for it")
        self._adapter_factory = factory
        self._branches, self._eager = 1, False

    def install_under_offload(self) -> None:
        from diffusion_worker.compat import cache_dit_compat

        own_forward = self._dit.forward
        adapter = cache_dit_compat.make_adapter(self._adapter_factory, self._dit)
        shortest = min(len(stack) for stack in adapter.blocks[0])
        self._computed = self._options.compute_blocks or max(1, min(8, shortest // 2))
        if self._computed > shortest:
            raise ValueError(
                f"cache.options.computeBlocks is above the {shortest} blocks of one of its lists"
            )
        cache_dit_compat.apply_cache(adapter, self._config(active=False))
        # Modular blocks pass only the inputs that the signature names, and cache-dit's names none.
        update_wrapper(self._dit.forward, own_forward)

    def begin(self, position: Position, eager: bool) -> None:
        self._eager = eager

    def before_call(self, step: int, branch: int) -> None:
        if step == 0:
            self._branches = branch + 1
        # cache-dit cannot tell the branches apart if there are more than two, or more than in the first step.
        elif branch >= self._branches or (step == 1 and self._branches > 2):
            self.forget()
        elif (step, branch) == (1, 0):
            self._refresh(active=True)

    def forget(self) -> None:
        self._refresh(active=False)

    def _refresh(self, active: bool) -> None:
        from cache_dit import refresh_context

        refresh_context(self._dit, cache_config=self._config(active))

    def _config(self, active: bool) -> Any:
        from cache_dit import DBCacheConfig

        options = self._options
        # A threshold of 0 never skips, and 1 always does. Every setting is given, because a refresh keeps the
        # old value of any that is left out.
        threshold = 1.0 if self._eager else 0.08 if options.threshold is None else options.threshold
        return DBCacheConfig(
            Fn_compute_blocks=self._computed,
            residual_diff_threshold=threshold if active else 0.0,
            max_warmup_steps=1 if self._eager else (options.warmup_steps or 8) - 1,
            max_continuous_cached_steps=options.max_skip_steps or -1,
            enable_separate_cfg=self._branches == 2,
            num_inference_steps=int(_ALWAYS),
        )


CACHE_BACKENDS: dict[str, type[Backend]] = {
    "first_block": FirstBlock,
    "mag_cache": MagCache,
    "cache_dit": CacheDit,
}
