"""Calls a standard pipeline, watches it prepare its latents, and reads what it returns."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch

from diffusion_worker.hooks import Method, wrap
from diffusion_worker.pipelines.adapter import CallObserver
from diffusion_worker.pipelines.outputs import SOUND_FIELDS, Output
from diffusion_worker.request_error import RequestError

# A safety checker sets one of these for each image that it has replaced with a black one.
_WITHHELD_FIELDS = ("nsfw_content_detected", "nsfw_detected", "watermark_detected")


def call(
    pipeline: Any, arguments: Mapping[str, Any], generator: torch.Generator, observer: CallObserver
) -> Output:
    """`arguments` have the pipeline's own names and types."""
    prepared: dict[str, int] = {}

    def check_latents(given: Mapping[str, Any]) -> None:
        prepared.update({name: value for name, value in given.items() if type(value) is int})
        observer.check_shape(prepared, False)

    def check_pixels(given: Mapping[str, Any]) -> None:
        """DeepFloyd IF has no latents. It scales its image to a size of its own, and denoises that."""
        if isinstance(image := given.get("image"), torch.Tensor):
            observer.check_shape({"width": image.shape[-1], "height": image.shape[-2]}, True)

    pipeline.set_progress_bar_config(disable=True)
    inner_pipelines = [part for part in vars(pipeline).values() if hasattr(part, "progress_bar")]
    checks = {"prepare_latents": check_latents, "prepare_intermediate_images": check_pixels}
    with observer.progress.following(inner_pipelines or [pipeline]), ExitStack() as undo:
        for method in filter(partial(hasattr, pipeline), checks):
            wrap(pipeline, method, partial(_observed, checks[method]), undo)
        result = pipeline(**arguments, generator=generator, output_type="np")
    return Output.of(
        result[0],
        field=next(iter(result)) if isinstance(result, Mapping) else None,
        prepared=prepared,
        sound=next((s for name in SOUND_FIELDS if (s := getattr(result, name, None)) is not None), None),
        withheld=any(np.any(getattr(result, name, None)) for name in _WITHHELD_FIELDS),
    )


def refuse_bad_inputs(pipeline: Any, undo: ExitStack) -> None:
    """Make a 400 of whatever the pipeline's `check_inputs` rejects."""
    if hasattr(pipeline, "check_inputs"):
        wrap(pipeline, "check_inputs", _raising_bad_request, undo)


def _raising_bad_request(check_inputs: Method) -> Method:
    def check(*args: Any, **kwargs: Any) -> Any:
        try:
            return check_inputs(*args, **kwargs)
        except (ValueError, TypeError) as error:
            raise RequestError(400, str(error)[:1000]) from None

    return check


def _observed(observer: Callable[[Mapping[str, Any]], None], method: Method) -> Method:
    """Wrap a method, so that `observer` gets the arguments of each call first, by name."""

    def observed(*args: Any, **kwargs: Any) -> Any:
        observer(inspect.signature(method).bind(*args, **kwargs).arguments)
        return method(*args, **kwargs)

    return observed
