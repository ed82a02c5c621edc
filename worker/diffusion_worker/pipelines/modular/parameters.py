"""The arguments that a request may give some of a modular pipeline's workflows, with their defaults."""

import inspect
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

from diffusion_worker.pipelines import annotations, call_forms, controlnets
from diffusion_worker.pipelines.argument_names import UPSAMPLING
from diffusion_worker.pipelines.facts import modular_blocks
from diffusion_worker.pipelines.modular import guiders, inputs, upsampling
from diffusion_worker.pipelines.modular.guiders import Guider
from diffusion_worker.pipelines.modular.workflows import Offer, Workflow
from diffusion_worker.requests.capabilities import Parameter

_FLAG = Parameter(frozenset({"bool"}), False)
# Every request of a task has these, or none does. A video is a file that a task may leave to the request.
_OF_TASK = frozenset(inputs.USUAL) - {"video"}


def of_workflows(offer: Offer, workflows: Sequence[Workflow], own: Iterable[Guider]) -> dict[str, Parameter]:
    """The arguments that any of these workflows takes. The first is the plainest, and its defaults win."""
    flags = [flag for flag, refusal in offer.flags.items() if not refusal]
    paths = [(each.given, each.declared) for each in workflows]
    for given in [{**each.given, flag: True} for each in workflows for flag in flags]:
        paths.append((given, offer.inputs.of(offer.blocks.get_execution_blocks(**given))))
    found: dict[str, Parameter] = {}
    for name in dict.fromkeys(name for _, declared in paths for name in declared):
        readers = [(given, declared[name]) for given, declared in paths if name in declared]
        if inputs.can_be_given(first := readers[0][1]):
            shared = frozenset.intersection(*(frozenset(given) for given, _ in readers))
            needs = shared - {name, *workflows[0].given, *_OF_TASK} if name not in inputs.USUAL else ()
            own_flags = (flag for flag in offer.flags if name.startswith(f"{flag}_"))
            files = filter(None, [modular_blocks.READ_ONLY_BESIDE.get(name)])
            found[name] = _parameter(first, frozenset({*needs, *own_flags, *files}))
    found |= {flag: replace(_FLAG, refusal=refusal) for flag, refusal in offer.flags.items()}
    if any(upsampling.upsamplers(offer.blocks)):
        found[UPSAMPLING] = replace(_FLAG, default=True)
    undeclared = modular_blocks.UNDECLARED_DEFAULTS.get(offer.blocks.model_name, {})
    for name, value in (undeclared | offer.stand_ins).items():
        found[name] = replace(found[name], default=value)
    idle = (name for part in offer.lacks for name in modular_blocks.INPUTS_OF_COMPONENT.get(part, ()))
    for name in (*offer.fixed, *idle, *modular_blocks.UNREAD_INPUTS.get(offer.blocks.model_name, ())):
        found.pop(name, None)
    if guiders.SCHEDULE in found:
        found.setdefault("guidance_scale", Parameter(frozenset({"float"})))
    return found | {name: each for guider in own for name, each in guider.parameters()}


def _parameter(declared: inspect.Parameter, needs: frozenset[str]) -> Parameter:
    parameter = annotations.parameter(declared)
    # Files have checks of their own.
    return (
        replace(parameter, required=False)
        if annotations.takes_media(declared)
        else replace(parameter, needs=needs)
    )


def usable(declared: dict[str, Parameter], pipeline: Any) -> dict[str, Parameter]:
    """The arguments that the components can honour, with the defaults that only the built pipeline knows."""
    for name in ("width", "height", "num_frames"):
        if name in declared and declared[name].default is None:
            declared[name] = replace(declared[name], default=getattr(pipeline, f"default_{name}", None))
    for name in call_forms.unknown_schedules(pipeline):
        declared.pop(name, None)
    for setting, names in modular_blocks.FIXED_SCHEDULES.items():
        if pipeline.config.get(setting):
            declared = {name: each for name, each in declared.items() if name not in names}
    if not controlnets.modes(pipeline):
        declared.pop("control_mode", None)
    return controlnets.with_mode(declared, pipeline)
