"""The inputs that a request may give a workflow, read from what its blocks declare."""

import inspect
import math
import re
from collections.abc import Iterator, Mapping
from typing import Any

from diffusion_worker.pipelines import annotations
from diffusion_worker.pipelines.facts import modular_blocks
from diffusion_worker.pipelines.media_inputs import MediaInput
from diffusion_worker.pipelines.modular import blocks as block_tree
from diffusion_worker.pipelines.modular.descriptions import described_type
from diffusion_worker.requests.capabilities import MAX_REFERENCES, ReferenceRules

Declared = Mapping[str, inspect.Parameter]
# A request gives these, although some block may also work one out.
USUAL = ("prompt", "width", "height", "num_frames", "num_inference_steps", "image", "mask_image", "video")


class Inputs:
    """What all of a pipeline's blocks declare about their inputs."""

    def __init__(self, blocks: Any) -> None:
        # A call sets these defaults first, so they win over those of the blocks that run.
        self.defaults = {each.name: each.default for each in blocks.inputs if each.default is not None}
        self._hints: dict[str, Any] = {}
        self._described: dict[str, Any] = {}
        self._lengths: list[int] = []
        self._computed: set[str] = set()
        for step in block_tree.steps(blocks):
            taken = step.inputs
            self._hints = {each.name: each.type_hint for each in taken if each.type_hint} | self._hints
            self._described |= {e.name: hint for e in taken if e.name and (hint := described_type(e, step))}
            self._lengths += [each.default for each in taken if each.name == "num_frames" and each.default]
            self._computed |= set(step.intermediate_output_names) - {each.name for each in taken}
        self._computed -= set(USUAL)
        self.triggers = block_tree.triggers(blocks)
        self.names = frozenset(blocks.input_names)

    @property
    def flags(self) -> list[str]:
        """The triggers that are true or false. One that no block takes has no declared type."""
        own = (name for name in self.triggers if not self._is_internal(name))
        return sorted(name for name in own if self._hints.get(name) is bool or name.startswith("use_"))

    def of(self, path: Any) -> dict[str, inspect.Parameter]:
        """The inputs of one path through the blocks, in the form of a function's arguments."""
        taken = (each for each in path.inputs if each.name and not self._is_internal(each.name))
        return {each.name: self._as_argument(each) for each in taken}

    def _is_internal(self, name: str) -> bool:
        return name in self._computed or bool(re.fullmatch(modular_blocks.INTERNAL_INPUTS, name))

    def _as_argument(self, declared: Any) -> inspect.Parameter:
        name, hint = declared.name, declared.type_hint or self._hints.get(declared.name)
        if not annotations.kinds_of(hint):
            hint = modular_blocks.INPUT_TYPES.get(name, hint)
        hint = self._described.get(name, hint)
        default = self.defaults.get(name, declared.default)
        if default is None and declared.required and name == "num_frames":  # Another workflow's will do.
            default = next(iter(self._lengths), None)
        if default is None and declared.required and name not in ("width", "height", "num_inference_steps"):
            default = inspect.Parameter.empty
        return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=hint)


def media_inputs(pipeline_class: type, declared: Declared, sample_rate: int = 0) -> Iterator[MediaInput]:
    """Those of a workflow's inputs that a request fills with files. `sample_rate` is its audio VAE's."""
    for each in filter(annotations.takes_media, declared.values()):
        sound = annotations.sound_input(each, sample_rate)
        yield sound or annotations.media_input(pipeline_class, each, declared.keys())


def reference_rules(path: Any, name: str) -> ReferenceRules:
    """The limits of the first step that reads this input, which keeps most of them as attributes."""
    step = next(step for step in block_tree.steps(path) if name in step.input_names)
    own = vars(step)
    return ReferenceRules(
        most=min(own.get("max_references", MAX_REFERENCES), MAX_REFERENCES),
        most_of_kind={
            kind: most for kind in ("image", "video", "audio") if (most := own.get(f"max_{kind}s"))
        },
        least_seconds=own.get("min_reference_duration", 0),
        most_seconds=own.get("max_reference_duration", math.inf),
        **modular_blocks.REFERENCE_RULES.get(step.model_name, {}),
    )


def can_be_given(declared: inspect.Parameter) -> bool:
    return annotations.takes_media(declared) or bool(annotations.parameter(declared).kinds)
