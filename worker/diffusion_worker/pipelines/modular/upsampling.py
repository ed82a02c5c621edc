"""Controls a prompt upsampler that the blocks always run: a language model that rewrites the prompt.

It writes hundreds of tokens, and each is a pass through a model that may be streamed. So a request can turn
it off, and a trial has it write only enough to show its memory and the order of its blocks.
"""

from collections.abc import Collection, Iterator
from typing import Any

from diffusion_worker.compat import diffusers_compat
from diffusion_worker.pipelines import blame
from diffusion_worker.pipelines.argument_names import BRIEFLY, UPSAMPLING
from diffusion_worker.pipelines.modular import blocks as block_tree
from diffusion_worker.request_error import refuse

_TRIAL_TOKENS = 2


def upsamplers(blocks: Any) -> Iterator[str]:
    """The names of the steps that always run, and only rewrite the prompt."""
    for name, step in blocks.sub_blocks.items():
        always_runs = getattr(step, "default_block_name", True) and UPSAMPLING not in step.input_names
        if always_runs and step.intermediate_output_names == ["prompt"]:
            yield name


def drop_absent(blocks: Any, present: Collection[str]) -> None:
    """Remove such a step if the pipeline was saved without its models."""
    for name in list(upsamplers(blocks)):
        if set(present).isdisjoint(blocks.sub_blocks[name].component_names):
            del blocks.sub_blocks[name]


def control(pipeline: Any) -> None:
    """Have each such step follow the flag in the state of a call."""
    blocks = diffusers_compat.live_blocks(pipeline)
    for name in list(upsamplers(blocks)):
        others = {
            taken for key, step in blocks.sub_blocks.items() if key != name for taken in step.input_names
        }
        blocks.sub_blocks[name] = _ControlledStep(blocks.sub_blocks[name], others)


class _ControlledStep(block_tree.WrappedStep):
    def __init__(self, step: Any, taken_by_others: Collection[str]) -> None:
        super().__init__(step)
        self._own_defaults = {
            each.name: each.default for each in step.inputs if each.name not in taken_by_others
        }

    def __call__(self, pipeline: Any, state: Any) -> tuple[Any, Any]:
        mode = state.get(UPSAMPLING, True)
        if not mode:
            for name in (name for name, default in self._own_defaults.items() if state.get(name) != default):
                raise refuse(f"extra_params.{name}", f"has no effect without {UPSAMPLING}. Leave it out.")
            return pipeline, state
        used = type(state)(state.values | {"max_new_tokens": _TRIAL_TOKENS}) if mode == BRIEFLY else state
        try:
            self.__wrapped__(pipeline, used)
        except RuntimeError as error:
            if not blame.is_deliberate(error):
                raise
            if mode != BRIEFLY:  # The block finds the model's answer unusable, as a trial's short one is.
                advice = f"Reword it, or in extra_params raise max_new_tokens or turn off {UPSAMPLING}."
                raise refuse("prompt", f"could not be upsampled. {advice}") from error
        return pipeline, state
