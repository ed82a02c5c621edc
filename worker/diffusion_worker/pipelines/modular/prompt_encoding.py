"""Wraps a modular pipeline's text-encoding steps, for long prompts, cut prompts and the prompt cache."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch

from diffusion_worker.compat import diffusers_compat
from diffusion_worker.hooks import Method, wrap
from diffusion_worker.pipelines.modular import blocks as block_tree
from diffusion_worker.pipelines.prompts import long_prompts
from diffusion_worker.pipelines.prompts.prompt_cache import PromptCache
from diffusion_worker.pipelines.prompts.prompt_truncation import Cut, texts_in


def encoding_steps(blocks: Any) -> Iterator[tuple[Any, str]]:
    """Each step that runs a text encoder, as its parent and its name there.

    One that rewrites the prompt is left out, since it may draw random numbers.
    """
    for parent in diffusers_compat.walk_blocks(blocks):
        for name, step in () if block_tree.is_loop(parent) else parent.sub_blocks.items():
            encodes = not step.sub_blocks and any("text_encoder" in each for each in step.component_names)
            if encodes and "prompt" in step.input_names and "prompt" not in step.intermediate_output_names:
                yield parent, name


def wrap_encoding(pipeline: Any, cuts: list[Cut], prompts: PromptCache | None, undo: ExitStack) -> None:
    """Whatever a step cuts from a prompt joins `cuts`."""
    for parent, name in list(encoding_steps(diffusers_compat.live_blocks(pipeline))):
        step = parent.sub_blocks[name]
        wrap(step, "set_block_state", lambda method: partial(_noting_cuts, cuts, method), undo)
        if long_prompts.suits_models(pipeline) and hasattr(step, "encode_prompt"):
            wrap(step, "encode_prompt", partial(long_prompts.in_chunks, pipeline, cuts), undo)
        if prompts:
            undo.callback(parent.sub_blocks.__setitem__, name, step)
            parent.sub_blocks[name] = _CachedStep(step, prompts)


def _noting_cuts(cuts: list[Cut], set_block_state: Method, state: Any, made: Any) -> None:
    """Some steps cut a prompt after the text encoder has run. They leave a view of its longer embeddings."""
    for name in ("prompt", "negative_prompt"):
        kept, mask = made[f"{name}_embeds"], made[f"{name}_embeds_mask"]
        if (
            isinstance(kept, torch.Tensor)
            and mask is not None
            and kept.shape[1] == made["max_sequence_length"]
        ):
            is_start = kept.storage_offset() == 0 and kept.stride(0) > kept[0].numel()
            if is_start and mask[:, -1].any():
                cuts += [Cut(text, "tokenizer", kept.shape[1]) for text in texts_in(made[name])]
    set_block_state(state, made)


class _CachedStep(block_tree.WrappedStep):
    """Runs a step only for inputs that the cache lacks.

    The step gets a state that holds nothing but its declared inputs, so it can depend on nothing outside the
    key. It also asks the guiders whether to encode the negative prompt.
    """

    def __init__(self, step: Any, prompts: PromptCache) -> None:
        super().__init__(step)
        self._prompts = prompts

    def __call__(self, pipeline: Any, state: Any) -> tuple[Any, Any]:
        def encode(inputs: Mapping[str, Any], passes: list[int]) -> Any:
            _, own = self.__wrapped__(pipeline, type(state)(dict(inputs)))
            return own.values, own.kwargs_mapping

        inputs = {name: state.values[name] for name in self.__wrapped__.input_names if name in state.values}
        parts = pipeline.components.items()
        passes = [part.num_conditions for name, part in parts if "guider" in name and part is not None]
        cached = self._prompts.around(type(self.__wrapped__), pipeline.components, encode)
        values, groups = cached(inputs, passes)
        state.values.update(values)
        for group, names in groups.items():
            state.kwargs_mapping.setdefault(group, []).extend(names)
        return pipeline, state
