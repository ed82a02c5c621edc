"""parallel.contextParallelSize: splits a DiT's tokens over several ranks, by the model's own plan.

Every rank runs the whole pipeline from the same seed, so it calls the DiT with the same inputs. Within that
*pass* it keeps only its share of the tokens, until the last layer gathers them. So outside a pass, all ranks
hold the same values, and nothing there knows of the split.

A pass that cannot be split runs whole on every rank. That, and whether a pass's shares are even, follows from
the whole inputs. So the ranks agree on both with no message.
"""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.compat import context_plans, ulysses
from diffusion_worker.compat.context_plans import Split
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.hooks import HookOrder, Method, Wrapper, wrap_model

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass
class SplitPass:
    """One call of a DiT whose tokens are split."""

    group: ulysses.Ulysses
    is_even: bool = True  # Whether all that has been split so far gave each rank equally many tokens.

    def summed(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of all ranks' values. It has the same bits on each."""
        return self.group.unshard(values[None], 0, is_even=True).sum(0)


class _TooFewTokens(Exception):
    """A rank would get no token, which the models' code cannot handle."""


_pass: ContextVar[SplitPass | None] = ContextVar("split_pass", default=None)
current_pass = _pass.get


@contextmanager
def within(split: SplitPass | None) -> Iterator[None]:
    """The context for any part of a pass, on whichever thread that part runs."""
    token = _pass.set(split)
    try:
        yield
    finally:
        _pass.reset(token)


def check_models(size: int, dits: Mapping[str, nn.Module]) -> None:
    """Raises a Failure if a pipeline's tokens cannot be split over this many ranks."""
    if size == 1:
        return
    if not dits:
        message = "parallel.contextParallelSize splits a DiT's tokens, and the pipeline has no DiT."
        raise Failure(Reason.PARALLELISM_UNSUPPORTED, message)
    for name, dit in dits.items():
        try:
            context_plans.plan_for(dit)
        except ValueError as error:
            message = (
                f"The tokens of {name} ({type(dit).__name__}) cannot be split over {size} ranks: {error} "
                "Use parallel.contextParallelSize: 1."
            )
            raise Failure(Reason.PARALLELISM_UNSUPPORTED, message, name) from None


class TokenSplit:
    """Splits the passes of a pipeline's DiTs, if the ranks' layout says so."""

    def __init__(
        self, dits: Mapping[str, nn.Module], ranks: ParallelState, device: torch.device, undo: ExitStack
    ) -> None:
        self.warnings: list[str] = []  # What the client of the running request should be told.
        if ranks.layout.context == 1:
            return
        self._group = ulysses.Ulysses(ranks.context_group, device.type)
        for dit in dits.values():
            plan = context_plans.plan_for(dit)
            _add_hooks(dit, plan, undo)
            wrap_model(dit, "forward", HookOrder.SPLIT_TOKENS, partial(self._splitting, dit, plan), undo)

    def _splitting(self, dit: nn.Module, plan: context_plans.Plan, forward: Method) -> Method:
        names, attention = _parameter_names(dit), list(plan.attention_in(dit))
        _route(attention)

        def call(*args: Any, **kwargs: Any) -> Any:
            given = dict(zip(names, args, strict=False)) | kwargs
            why = next((why for name, why in plan.obstacles.items() if given.get(name) is not None), None)
            # A pipeline or a guider may have changed the attention since the last pass.
            if not (why := _route(attention) or why):
                try:
                    with within(SplitPass(self._group)):
                        keywords = plan.lengthened(kwargs, self._group.size)
                        shares = _split_inputs(names, plan.inputs.get("", {}), dit, args, keywords)
                        return forward(*shares[0], **shares[1])
                except _TooFewTokens:
                    why = "its prompt or its image has fewer tokens than there are GPUs"
            warning = f"Some or all of this request ran at the speed of one GPU, because {why}."
            if warning not in self.warnings:
                self.warnings.append(warning)
            with within(None):
                return forward(*args, **kwargs)

        return call


# Splitting and gathering


def _add_hooks(dit: nn.Module, plan: context_plans.Plan, undo: ExitStack) -> None:
    """These are torch's hooks, which lie outside all that wraps a block's `forward`."""
    eager: Wrapper = torch.compiler.disable  # Helios has them within its blocks.
    for path, splits in plan.inputs.items():
        for module in ulysses.modules_at(dit, path) if path else ():
            hook = eager(partial(_split_inputs, _parameter_names(module), splits))
            undo.enter_context(module.register_forward_pre_hook(hook, with_kwargs=True))
    after = [(path, partial(_split_outputs, splits)) for path, splits in plan.outputs.items()]
    after += [(path, partial(_gathered, dim)) for path, dim in plan.gathers.items()]
    for path, hook in after:
        for module in ulysses.modules_at(dit, path):
            undo.enter_context(module.register_forward_hook(eager(hook)))


def _parameter_names(module: nn.Module) -> list[str]:
    return list(inspect.signature(type(module).forward).parameters)[1:]


def _split_inputs(
    names: list[str], splits: Mapping[str, Split], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    by_position = (_share(value, splits.get(name)) for name, value in zip(names, args, strict=False))
    by_name = {name: _share(value, splits.get(name)) for name, value in kwargs.items()}
    return (*by_position, *args[len(names) :]), by_name


def _split_outputs(splits: Mapping[int, Split], _: nn.Module, __: object, outputs: tuple[Any, ...]) -> Any:
    return tuple(_share(output, splits.get(index)) for index, output in enumerate(outputs))


def _share(value: Any, how: Split | None) -> Any:
    if not how or value is None or not (split := current_pass()):
        return value
    if isinstance(value, list | tuple):
        return [_share(each, how) for each in value]
    if how.ndim not in (None, value.ndim) or (how.may_broadcast and value.shape[how.dim] == 1):
        return value
    if (tokens := value.shape[how.dim]) < split.group.size:
        raise _TooFewTokens
    split.is_even &= tokens % split.group.size == 0
    return split.group.shard(value, how.dim)


def _gathered(dim: int, _: nn.Module, __: object, share: torch.Tensor) -> torch.Tensor:
    return split.group.unshard(share, dim, split.is_even) if (split := current_pass()) else share


# Attention


def _route(attention: list[Any]) -> str | None:
    """Have these attention modules see all ranks' tokens. Returns why they cannot, if one cannot."""
    why = None
    for module in attention:
        if is_hooked := ulysses.has_hooks(module):
            why = "its guider changes the model's attention"
        if not ulysses.route_attention(module.processor, None if is_hooked else _dispatch):
            why = f"the attention of {type(module.processor).__name__} cannot be split"
    return why


def _dispatch(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *,
    backend: Any = None,
    parallel_config: object = None,
    **options: Any,
) -> Any:
    """Stands in for `dispatch_attention_fn`, which has the context-parallel form of only a few backends."""
    if parallel_config is None:
        return dispatch_attention_fn(query, key, value, attn_mask, backend=backend, **options)
    for name in options:
        if options[name]:
            raise NotImplementedError(f"Attention with {name} cannot be split.")
    attend = _attend_opaquely if torch.compiler.is_compiling() else _attend
    return attend(query, key, value, attn_mask, None if backend is None else backend.value)


def _attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    backend: str | None,
) -> torch.Tensor:
    attention: ulysses.Attention = partial(dispatch_attention_fn, backend=backend)
    if split := current_pass():
        return split.group.attend(attention, query, key, value, mask, split.is_even).contiguous()
    return attention(query, key, value, mask).contiguous()


# The compiler does not look inside an operator. So one graph serves even, uneven and whole passes, and a rank
# issues the same collectives whether or not it has a graph for a call.
_attend_opaquely = torch.library.custom_op("diffusion_worker::split_attention", _attend, mutates_args=())
_attend_opaquely.register_fake(
    lambda query, key, value, *_: query.new_empty(*query.shape[:3], value.shape[3])
)
