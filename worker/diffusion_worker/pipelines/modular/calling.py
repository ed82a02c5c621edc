"""Calls a modular pipeline, follows its loops, and reads what it has made."""

import sys
from collections.abc import Mapping
from contextlib import ExitStack
from contextvars import ContextVar
from functools import partial
from types import SimpleNamespace
from typing import Any

import diffusers
import torch
from tqdm.auto import tqdm

from diffusion_worker.compat import diffusers_compat
from diffusion_worker.hooks import Method, wrap
from diffusion_worker.pipelines.adapter import CallObserver
from diffusion_worker.pipelines.argument_names import UPSAMPLING
from diffusion_worker.pipelines.modular import blocks as block_tree
from diffusion_worker.pipelines.modular import guiders
from diffusion_worker.pipelines.modular.workflows import Offer
from diffusion_worker.pipelines.outputs import SOUND_FIELDS, Output

_SHAPE = ("width", "height", "num_frames")
# What `Progress` follows of the call that runs on this thread.
_stage: ContextVar[Any] = ContextVar("stage", default=None)


def call(
    offer: Offer,
    pipeline: Any,
    arguments: Mapping[str, Any],
    generator: torch.Generator,
    observer: CallObserver,
) -> Output:
    """`arguments` have the blocks' own names and types, and include those of the guiders."""
    given = {**arguments, "generator": generator, "output_type": "np"}
    prepared: dict[str, int] = {}

    def check_shape(read_state: Method, state: Any) -> Any:
        """The first loop starts when the blocks have settled on a size and a length."""
        if not prepared:
            prepared.update({name: value for name in _SHAPE if type(value := state.get(name)) is int})
            observer.check_shape(prepared, False)
        return read_state(state)

    stage = SimpleNamespace(scheduler=getattr(pipeline, "scheduler", None), progress_bar=tqdm)
    with observer.progress.following([stage]), ExitStack() as undo:
        undo.callback(_stage.reset, _stage.set(stage))
        for guider in guiders.of_pipeline(pipeline, offer.inputs.names):
            undo.callback(setattr, pipeline, guider.name, getattr(pipeline, guider.name))
            setattr(pipeline, guider.name, guider.new(arguments))
            for name in guider.settings:
                given.pop(name, None)
        for loop in filter(
            block_tree.is_loop, diffusers_compat.walk_blocks(diffusers_compat.live_blocks(pipeline))
        ):
            wrap(loop, "get_block_state", lambda method: partial(check_shape, method), undo)
        # The pipeline drops a flag that no block declares as an input, unless it is in the state already.
        undeclared = {UPSAMPLING, *offer.inputs.triggers} - offer.inputs.names
        hidden = {name: given.pop(name) for name in undeclared & given.keys()}
        made = pipeline(diffusers.modular_pipelines.PipelineState(hidden), **given).values
    field = "videos" if made.get("videos") is not None else "images"
    return Output.of(
        made[field],
        field=field if offer.makes == "video" else "images",
        prepared=prepared,
        sound=next(
            (made[name] for name in SOUND_FIELDS if name in offer.outputs and made.get(name) is not None),
            None,
        ),
        withheld=False,
    )


def count_steps(pipeline: Any) -> None:
    """Have the pipeline's loops count their steps for the request that runs them, and print nothing."""
    for block in diffusers_compat.walk_blocks(diffusers_compat.live_blocks(pipeline)):
        if block_tree.is_loop(block):
            block.progress_bar = _progress_bar
        if hasattr(module := sys.modules[type(block).__module__], "tqdm"):  # Some loops make their own bar.
            vars(module)["tqdm"] = _progress_bar


def _progress_bar(*args: Any, **kwargs: Any) -> Any:
    stage = _stage.get()
    return (stage.progress_bar if stage else tqdm)(*args, **kwargs)
