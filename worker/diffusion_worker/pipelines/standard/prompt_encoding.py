"""Wraps a standard pipeline's `encode_prompt`, for long prompts, cut prompts and the prompt cache."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

from diffusion_worker.compat import diffusers_compat
from diffusion_worker.hooks import Method, wrap
from diffusion_worker.pipelines.prompts import long_prompts
from diffusion_worker.pipelines.prompts.prompt_cache import PromptCache
from diffusion_worker.pipelines.prompts.prompt_truncation import Cut, texts_in


def wrap_encoding(pipeline: Any, cuts: list[Cut], prompts: PromptCache | None, undo: ExitStack) -> None:
    """Whatever the pipeline cuts from a prompt joins `cuts`."""
    if hasattr(pipeline, diffusers_compat.QWEN_EMBED_METHOD) and hasattr(pipeline, "encode_prompt"):
        _watch_embeddings(pipeline, cuts, undo)
    if method := chunked_method(pipeline):
        wrap(pipeline, method, partial(long_prompts.in_chunks, pipeline, cuts), undo)
    if prompts and hasattr(pipeline, "encode_prompt"):
        wrap(pipeline, "encode_prompt", partial(prompts.around, type(pipeline), pipeline.components), undo)


def chunked_method(pipeline: Any) -> str | None:
    """The method that encodes all of the pipeline's texts in one call, if they can be encoded in chunks."""
    method = next((name for name in diffusers_compat.ENCODE_PROMPT_METHODS if hasattr(pipeline, name)), None)
    if not method or not long_prompts.suits_models(pipeline):
        return None
    encoded = inspect.signature(getattr(pipeline, method)).parameters
    others = inspect.signature(pipeline.__call__).parameters.keys() - encoded.keys()
    # CycleDiffusion encodes its `source_prompt` in a call of its own, which could get fewer chunks.
    # Attend-and-Excite's `token_indices` assume that only the first and last tokens are special.
    if any(name.endswith(("_prompt", "token_indices")) and not name.startswith("num_") for name in others):
        return None
    return method


def _watch_embeddings(pipeline: Any, cuts: list[Cut], undo: ExitStack) -> None:
    """Qwen-Image cuts a prompt a second time, after its text encoder has run."""
    embedded = 0

    def measured(embed: Method, *args: Any, **kwargs: Any) -> Any:
        nonlocal embedded
        output = embed(*args, **kwargs)
        embedded = output[0].shape[1]
        return output

    def compared(encode_prompt: Method, *args: Any, **kwargs: Any) -> Any:
        nonlocal embedded
        embedded = 0
        output = encode_prompt(*args, **kwargs)
        if embedded and (kept := output[0].shape[1]) < embedded:
            cuts.extend(Cut(text, "tokenizer", kept) for text in texts_in(kwargs.get("prompt")))
        return output

    wrap(pipeline, diffusers_compat.QWEN_EMBED_METHOD, lambda method: partial(measured, method), undo)
    wrap(pipeline, "encode_prompt", lambda method: partial(compared, method), undo)
