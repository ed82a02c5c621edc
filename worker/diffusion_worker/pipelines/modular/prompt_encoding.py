"""Caches what a modular pipeline's text-encoding blocks add to its state."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

from diffusion_worker.compat import diffusers_compat
from diffusion_worker.pipelines.modular import blocks as block_tree
from diffusion_worker.pipelines.prompts.prompt_cache import PromptCache


def encoding_steps(blocks: Any) -> Iterator[tuple[Any, str]]:
    """Each step that runs a text encoder, as its parent and its name there.

    One that rewrites the prompt is left out, since it may draw random numbers.
    """
    for parent in block_tree.walk(blocks):
        for name, step in () if block_tree.is_loop(parent) else parent.sub_blocks.items():
            encodes = not step.sub_blocks and any("text_encoder" in each for each in step.component_names)
            if encodes and "prompt" in step.input_names and "prompt" not in step.intermediate_output_names:
                yield parent, name


def cache_encoding(pipeline: Any, prompts: PromptCache, undo: ExitStack) -> None:
    for parent, name in list(encoding_steps(diffusers_compat.live_blocks(pipeline))):
        undo.callback(parent.sub_blocks.__setitem__, name, parent.sub_blocks[name])
        parent.sub_blocks[name] = _CachedStep(parent.sub_blocks[name], prompts)


class _CachedStep:
    """Stands in for a step, and runs it only for inputs that the cache lacks.

    The step gets a state that holds nothing but its declared inputs, so it can depend on nothing outside the
    key. It also asks the guiders whether to encode the negative prompt.
    """

    def __init__(self, step: Any, prompts: PromptCache) -> None:
        self._step, self._prompts = step, prompts

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def __call__(self, pipeline: Any, state: Any) -> tuple[Any, Any]:
        def encode(inputs: Mapping[str, Any], passes: list[int]) -> Any:
            _, own = self._step(pipeline, type(state)(dict(inputs)))
            return own.values, own.kwargs_mapping

        inputs = {name: state.values[name] for name in self._step.input_names if name in state.values}
        parts = pipeline.components.items()
        passes = [part.num_conditions for name, part in parts if "guider" in name and part is not None]
        values, groups = self._prompts.around(type(self._step), encode)(inputs, passes)
        state.values.update(values)
        for group, names in groups.items():
            state.kwargs_mapping.setdefault(group, []).extend(names)
        return pipeline, state
