"""Repairs of faults in diffusers' pipelines. Each lasts for one call, and does nothing where it has no cause.

To add one, write a function of the pipeline and of the stack that undoes it, and list it in `_REPAIRS`.
Repairs of a modular pipeline's blocks are in `block_repairs.py`.
"""

import inspect
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
import transformers

from diffusion_worker.compat import block_repairs, diffusers_compat, neighborhood_attention
from diffusion_worker.hooks import Method, wrap

# A caption is cleaned in one piece up to this many characters, which is about three times what PixArt reads.
_WHOLE_CAPTION = 4000
_CAPTION_PIECE = 250


@contextmanager
def repaired(pipeline: Any) -> Iterator[None]:
    with ExitStack() as undo:
        for repair in (*_REPAIRS, *block_repairs.REPAIRS):
            repair(pipeline, undo)
        yield


def custom_sigmas(pipeline: Any, sigmas: list[float]) -> Any:
    """A request's sigmas, as the scheduler takes them. A few work only on an array, and not on a list."""
    needs_array = type(getattr(pipeline, "scheduler", None)).__name__.startswith(("UniPC", "Helios"))
    return np.array(sigmas, dtype=float) if needs_array else sigmas


def _clip_skip(pipeline: Any, undo: ExitStack) -> None:
    """With clip_skip, pipelines call `text_encoder.text_model`, which transformers merged into its owner."""
    for encoder in pipeline.components.values():
        if isinstance(encoder, transformers.CLIPTextModel) and not hasattr(encoder, "text_model"):
            vars(encoder)["text_model"] = encoder  # Assigning it would make the model its own submodule.
            undo.callback(vars(encoder).pop, "text_model", None)


def _chroma_inpainting(pipeline: Any, undo: ExitStack) -> None:
    """The pipeline reads FLUX's `guidance_embeds` from a config that has none, and never uses the result."""
    if type(pipeline).__name__ == "ChromaInpaintPipeline":
        dit, name = pipeline.transformer, diffusers_compat.CONFIG_ATTRIBUTE
        undo.callback(vars(dit).__setitem__, name, vars(dit)[name])
        dit.register_to_config(guidance_embeds=False)


def _normalised_latents(pipeline: Any, undo: ExitStack) -> None:
    """Some SDXL pipelines forget the VAE's `latents_mean` and `latents_std`, which Playground 2.5 has."""
    if not type(pipeline).__name__.startswith("StableDiffusionXL"):
        return
    config = pipeline.vae.config
    if config.get("latents_mean") is None or config.get("latents_std") is None:
        return

    def statistics(like: torch.Tensor) -> list[torch.Tensor]:
        return [like.new_tensor(each).view(1, -1, 1, 1) for each in (config.latents_mean, config.latents_std)]

    def encode(method: Method, *args: Any, **kwargs: Any) -> Any:
        scaled = method(*args, **kwargs)
        mean, std = statistics(scaled)
        return (scaled - mean * config.scaling_factor) / std

    def decode(method: Method, latents: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        mean, std = statistics(latents)
        return method(latents * std + mean, *args, **kwargs)

    name = diffusers_compat.ENCODE_IMAGE_METHOD
    if hasattr(pipeline, name) and not _reads_latents_mean(getattr(type(pipeline), name)):
        wrap(pipeline, name, lambda method: partial(encode, method), undo)
    if not _reads_latents_mean(type(pipeline).__call__):
        wrap(pipeline.vae, "decode", lambda method: partial(decode, method), undo)


def _reads_latents_mean(function: Method) -> bool:
    return "latents_mean" in inspect.unwrap(function).__code__.co_names


def _caption_cleaning(pipeline: Any, undo: ExitStack) -> None:
    """The time that cleaning takes grows with the square of a text's length, so a long one goes in pieces."""

    def in_pieces(clean: Method, caption: str) -> str:
        pieces, size = [], _WHOLE_CAPTION
        while len(caption) > size:
            words = re.match(r"(?s).*\s", caption[:size])
            end = words.end() if words else size
            pieces.append(caption[:end])
            caption, size = caption[end:], _CAPTION_PIECE
        return " ".join(filter(None, map(clean, [*pieces, caption])))

    if hasattr(pipeline, name := diffusers_compat.CLEAN_CAPTION_METHOD):
        wrap(pipeline, name, lambda clean: partial(in_pieces, clean), undo)


def _singular_block_noise(pipeline: Any, undo: ExitStack) -> None:
    """Helios' stages factorise a matrix that its published gamma makes singular, so rounding may fail it."""
    scheduler = getattr(pipeline, "scheduler", None)
    if not type(pipeline).__name__.startswith("HeliosPyramid") or scheduler is None:
        return
    gamma, (_, rows, columns) = scheduler.config.gamma, pipeline.transformer.config.patch_size
    identity = torch.eye(rows * columns, device=pipeline.transformer.device)
    if torch.linalg.cholesky_ex(identity * (1 + gamma) - gamma).info:
        name = diffusers_compat.CONFIG_ATTRIBUTE
        undo.callback(vars(scheduler).__setitem__, name, vars(scheduler)[name])
        scheduler.register_to_config(gamma=gamma - 1e-6)


def _neighborhood_attention(pipeline: Any, undo: ExitStack) -> None:
    """The mask that LTX-2.5's diffusion decoder builds is larger than any GPU's memory."""
    decoder = getattr(pipeline, "diffusion_decoder", None)
    for module in decoder.modules() if decoder else ():
        if type(getattr(module, "processor", None)).__name__ == "LTX2VideoVaeNeighborhoodAttnProcessor":
            undo.callback(module.set_processor, module.processor)
            module.set_processor(neighborhood_attention.Processor())


_REPAIRS = (
    _neighborhood_attention,
    _singular_block_noise,
    _clip_skip,
    _chroma_inpainting,
    _normalised_latents,
    _caption_cleaning,
)
