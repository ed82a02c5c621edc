"""Wraps the methods of models and pipelines, in a fixed order and in a way that can be undone."""

import logging
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from enum import IntEnum, auto
from functools import update_wrapper
from typing import Any

log = logging.getLogger(__name__)
Method = Callable[..., Any]
Wrapper = Callable[[Method], Method]


class HookOrder(IntEnum):
    """The wrappers that a model's or a block's `forward` can have, from the innermost to the outermost."""

    COMPILE = auto()  # Innermost, so that a compiled graph sees weights only as inputs.
    COUNT_BLOCKS = auto()  # Tells the step cache that a block really ran.
    SPLIT_TOKENS = auto()  # Inside the sharing of passes, so that a guessed pass is split too.
    RUN_PASSES = auto()  # Inside offload, so that a block runs for all guidance passes from one copy.
    KEEP_OPERANDS = auto()  # Outside those passes, so that they share the dequantised weights.
    OFFLOAD = auto()  # Puts the weights on the device.
    SHARE_PASSES = auto()  # Outside offload, which so sees one call for all of those passes.
    STEP_CACHE = auto()  # Outside offload, so that a skipped block is never copied.
    CAST_INPUTS = auto()  # Converts the inputs to the model's dtype.
    REPORT_STEP = auto()  # Outermost, so that a cancelled request stops before any of the others runs.


def wrap_model(model: object, name: str, order: HookOrder, wrapper: Wrapper, undo: ExitStack) -> None:
    """Wrap a method of a model or a block, and check that no wrapper that belongs outside came first."""
    if (outermost := getattr(getattr(model, name), "hook_order", order)) > order:
        raise RuntimeError(f"{order.name} must wrap {type(model).__name__}.{name} before {outermost.name}.")
    wrap(model, name, wrapper, undo)
    getattr(model, name).hook_order = order


def wrap(owner: object, name: str, wrapper: Wrapper, undo: ExitStack) -> None:
    """Replace a method of one object until `undo` closes. Its signature stays, since pipelines inspect it."""
    attributes, method = vars(owner), getattr(owner, name)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, method)
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = update_wrapper(wrapper(method), method)


@contextmanager
def transaction() -> Iterator[ExitStack]:
    """Yields a stack of clean-up steps, which all run if the block raises. Otherwise the caller keeps it.

    If a clean-up step fails too, the others still run, and the first error is the one that is raised.
    """
    undo = ExitStack()
    try:
        yield undo
    except BaseException:
        try:
            undo.close()
        except Exception:
            log.exception("A clean-up step failed too")
        raise
