"""The components' dtypes: casts the inputs of each if they differ, and finds those that run slowly."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.hooks import HookOrder, Method, wrap_model
from diffusion_worker.platforms.base import Platform
from diffusion_worker.weights.component import Component
from diffusion_worker.weights.composition import CONTROLNET

# Timesteps, positions and rotary tables are left alone: they are float32 on purpose.
_DIT_INPUTS = ("hidden_states", "sample", "encoder_hidden_states", "pooled_projections", "controlnet_cond")


def slow_dtype_fallbacks(components: Sequence[Component], platform: Platform) -> list[Failure]:
    """The fallback for components in bfloat16, if the device has no hardware for it."""
    names = [component.name for component in components if component.dtype is torch.bfloat16]
    if not names or platform.has_fast_bfloat16():
        return []
    message = f"{platform.device_name} has no hardware for bfloat16, the dtype of {', '.join(names)}."
    return [Failure(Reason.BFLOAT16_EMULATED, message)]


def bridge_dtypes(models: Mapping[str, Any], components: Sequence[Component], undo: ExitStack) -> None:
    """Many pipelines assume one dtype throughout. If there are several, cast what passes between them."""
    if len({component.dtype for component in components}) == 1:
        return
    for component in components:
        model = models[component.name]
        if component.role == "dit" or component.name in (CONTROLNET, "vocoder"):
            wrap_model(
                model, "forward", HookOrder.CAST_INPUTS, partial(_cast_dit_inputs, component.dtype), undo
            )
        elif component.role == "vae":
            for method in filter(partial(hasattr, model), ("encode", "decode")):
                wrap_model(model, method, HookOrder.CAST_INPUTS, partial(_cast_vae_inputs, model), undo)


def _cast(value: Any, dtype: torch.dtype) -> Any:
    if isinstance(value, list):
        return [_cast(item, dtype) for item in value]
    return value.to(dtype) if isinstance(value, torch.Tensor) and value.is_floating_point() else value


def _cast_dit_inputs(dtype: torch.dtype, forward: Method) -> Method:
    def cast(*args: Any, **kwargs: Any) -> Any:
        named = {key: _cast(v, dtype) if key.startswith(_DIT_INPUTS) else v for key, v in kwargs.items()}
        return forward(*_cast(list(args[:1]), dtype), *args[1:], **named)

    return cast


def _cast_vae_inputs(vae: Any, method: Method) -> Method:
    def cast(*args: Any, **kwargs: Any) -> Any:
        dtype = vae.dtype  # Read at each call, since some pipelines upcast the VAE for a while.
        return method(*_cast(list(args), dtype), **{key: _cast(v, dtype) for key, v in kwargs.items()})

    return cast
