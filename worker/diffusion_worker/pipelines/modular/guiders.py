"""Gives each call guiders of its own, with the request's guidance.

A guider's scales are arguments like any other, named after the guider: `guider` has `guidance_scale`,
`guider_2` has `guidance_scale_2`, and `audio_guider` has `audio_guidance_scale`.
"""

import inspect
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import Parameter

_SCALE = "guidance_scale"
SCHEDULE = "guidance_schedule"  # A scale for each step, which a pipeline may take in place of a guider.


class Guider(NamedTuple):
    """A pipeline's guider, as it was saved."""

    name: str
    kind: Any
    config: Mapping[str, Any]
    # Beside an input guidance_scale, which feeds the DiT, the guider's own scale is true_cfg_scale.
    scale_argument: str

    @property
    def neutral_scale(self) -> float:
        """The scale that gives no guidance. The original formulation adds to the conditional prediction."""
        return 0.0 if self.config.get("use_original_formulation") else 1.0

    @property
    def settings(self) -> dict[str, str]:
        """For each argument that sets one of its scales, the guider's name for that scale."""
        scales = (key for key, value in self.config.items() if key.endswith("scale") and _is_number(value))
        return {
            self.scale_argument if key == _SCALE else self.name.replace("guider", key): key for key in scales
        }

    def parameters(self) -> Iterator[tuple[str, Parameter]]:
        for argument, key in self.settings.items():
            is_off = key == _SCALE and not self.config.get("enabled", True)
            default = self.neutral_scale if is_off else self.config[key]
            yield argument, Parameter(frozenset({"float"}), default, off_up_to=self.neutral_scale)

    def new(self, arguments: Mapping[str, Any]) -> Any:
        changes = {key: arguments[name] for name, key in self.settings.items() if name in arguments}
        if self.name == "guider_2" and _SCALE in arguments.keys() & self.config.keys():
            changes.setdefault(_SCALE, arguments[_SCALE])  # Standard pipelines guide both experts alike too.
        if _SCALE in changes:
            # Clients send 0 for no guidance. A guider would take that as a wish to ignore the prompt.
            changes[_SCALE] = max(changes[_SCALE], self.neutral_scale)
            changes["enabled"] = self.config.get("enabled", True) or changes[_SCALE] > self.neutral_scale
        taken = inspect.signature(self.kind).parameters
        return self.kind(**{key: value for key, value in {**self.config, **changes}.items() if key in taken})


def of_pipeline(pipeline: Any, inputs: Collection[str]) -> list[Guider]:
    """`inputs` are the names that the pipeline's blocks take."""
    parts = {
        name: part for name, part in pipeline.components.items() if "guider" in name and part is not None
    }
    return [_guider(name, type(part), part.config, inputs) for name, part in parts.items()]


def of_blocks(blocks: Any) -> list[Guider]:
    """The guiders that the blocks make, unless the index names others."""
    specs = {each.name: each for each in blocks.expected_components if "guider" in each.name}
    return [
        _guider(name, spec.type_hint, _defaults(spec.type_hint) | dict(spec.config or {}), blocks.input_names)
        for name, spec in specs.items()
    ]


def with_schedule(arguments: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments with a scale for each step: the request's, or else the default ones, resampled."""
    own = dict(arguments)
    scale, steps = own.pop(_SCALE, None), own.get("num_inference_steps", defaults["num_inference_steps"])
    if SCHEDULE in own:
        if scale is not None:
            raise refuse(f"extra_params.{SCHEDULE}", f"cannot be set beside {_SCALE}. Send one of them.")
        return {"num_inference_steps": len(own[SCHEDULE])} | own
    scales = defaults[SCHEDULE] if scale is None else [max(scale, 1.0)]
    return own | {SCHEDULE: [scales[(2 * step + 1) * len(scales) // (2 * steps)] for step in range(steps)]}


def _guider(name: str, kind: Any, config: Mapping[str, Any], inputs: Collection[str]) -> Guider:
    scale = "true_cfg_scale" if _SCALE in inputs else _SCALE
    return Guider(name, kind, config, name.replace("guider", scale))


def _defaults(kind: Any) -> dict[str, Any]:
    return {name: each.default for name, each in inspect.signature(kind).parameters.items()}


def _is_number(value: object) -> bool:
    return type(value) in (int, float)
