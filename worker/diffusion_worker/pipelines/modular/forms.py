"""The call forms of a modular pipeline's workflows, and the names and types of a call's arguments."""

import inspect
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from diffusion_worker.pipelines import annotations, call_forms, controlnets, media_inputs
from diffusion_worker.pipelines.argument_names import UPSAMPLING
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.facts import modular_blocks
from diffusion_worker.pipelines.media_inputs import UPLOADS, Input
from diffusion_worker.pipelines.modular import guiders, inputs, upsampling
from diffusion_worker.pipelines.modular.guiders import Guider
from diffusion_worker.pipelines.modular.workflows import Offer, Workflow
from diffusion_worker.pipelines.prompts import long_prompts
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import Parameter

_FLAG = Parameter(frozenset({"bool"}), False)


def parameters(offer: Offer, workflows: Sequence[Workflow], own: Iterable[Guider]) -> dict[str, Parameter]:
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
            needs = shared - {name, *workflows[0].given, *inputs.USUAL} if name not in inputs.USUAL else ()
            own_flags = (flag for flag in offer.flags if name.startswith(f"{flag}_"))
            found[name] = _parameter(first, frozenset({*needs, *own_flags}))
    found |= {flag: replace(_FLAG, refusal=refusal) for flag, refusal in offer.flags.items()}
    if any(upsampling.upsamplers(offer.blocks)):
        found[UPSAMPLING] = replace(_FLAG, default=True)
    undeclared = modular_blocks.UNDECLARED_DEFAULTS.get(offer.blocks.model_name, {})
    for name, value in (undeclared | _stand_ins(offer)).items():
        found[name] = replace(found[name], default=value)
    for name in (*_fixed(offer), *modular_blocks.UNREAD_INPUTS.get(offer.blocks.model_name, ())):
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


def forms_of(offer: Offer, pipeline: Any) -> list[CallForm]:
    """The ways to call each offered workflow, simplest first.

    A request chooses only a task, so a form also takes the files and arguments of its task's other workflows.
    """
    own = guiders.of_pipeline(pipeline, offer.inputs.names)
    pairs = [(each, form) for each in offer.workflows for form in _forms(offer, each, pipeline)]
    pairs.sort(key=lambda pair: (len(pair[1].inputs), bool(pair[0].fixed), len(pair[0].given)))
    declared, files = {}, {}
    for task in {form.task for _, form in pairs}:
        alike = [(workflow, form) for workflow, form in pairs if form.task == task]
        declared[task] = _usable(parameters(offer, [workflow for workflow, _ in alike], own), pipeline)
        if (offer.blocks.model_name, task) in modular_blocks.SIZED_BY_IMAGE:
            del declared[task]["width"], declared[task]["height"]
        files[task] = {arg.key: arg for _, form in alike for arg in (*form.inputs, *form.optional)}
    merged: dict[tuple[str, ...], CallForm] = {}
    for _, form in pairs:
        keys = tuple(arg.key for arg in form.inputs)
        optional = tuple(arg for key, arg in files[form.task].items() if key not in (*keys, *UPLOADS))
        merged.setdefault(keys, replace(form, declared=declared[form.task], optional=optional))
    return list(merged.values())


def translate(offer: Offer, form: CallForm, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A request's arguments, with the names and types that the blocks take."""
    own = _stand_ins(offer) | form.with_own_inputs(arguments) | _fixed(offer)
    own = controlnets.with_lists(own, form)
    own = {
        name: value
        for name, value in own.items()
        if name not in form.declared or form.declared[name].is_read(own)
    }
    _check_offered(offer, own)
    length = form.declared.get("num_frames")
    if offer.needs_length and length and length.default:
        own.setdefault("num_frames", length.default)
    guides_against_text = offer.blocks.model_name in modular_blocks.GUIDE_ONLY_AGAINST_TEXT
    if guides_against_text and own.get("guidance_scale", form.declared["guidance_scale"].default) > 1:
        own.setdefault("negative_prompt", "")
    if guiders.SCHEDULE in form.declared and "guidance_scale" not in offer.inputs.names:
        return guiders.with_schedule(own, offer.inputs.defaults)
    return own


def _forms(offer: Offer, workflow: Workflow, pipeline: Any) -> Iterator[CallForm]:
    """Files that select another workflow are left out. Those that select none may be given or not."""
    known = (*offer.workflows, *(each for each, _ in offer.withheld))
    # Where either of two files selects a workflow, such as a first or a last frame, it takes both as well.
    selecting = {
        name for each in known for name in each.given if each.name != workflow.name or name in UPLOADS
    }
    sample_rate = getattr(pipeline, "audio_sampling_rate", 0)
    media = [
        replace(each, required=each.required or each.name in workflow.given)
        for each in inputs.media_inputs(offer.pipeline_class, workflow.declared, sample_rate)
        if each.name in workflow.given or each.name not in selecting
    ]
    keyed: list[Input] = media_inputs.with_request_keys(media)
    # Only the pipeline's `image` is a request's main image, if it has one in any workflow.
    if "image" in offer.inputs.names:
        keyed = [replace(arg, key=arg.media.name) if arg.key in UPLOADS else arg for arg in keyed]
    unused = frozenset(offer.components) - set(workflow.path.component_names)
    keyed = [replace(arg, excludes=_never_beside(offer, arg.media.name)) for arg in keyed]
    keyed = [
        replace(arg, rules=inputs.reference_rules(workflow.path, arg.media.name))
        if arg.media.kind == "reference"
        else arg
        for arg in keyed
    ]
    if any(arg.key.startswith("control") for arg in keyed):
        keyed = controlnets.with_copies(keyed, pipeline)
    chunks = long_prompts.suits_models(pipeline)
    bare = CallForm(pipeline, {}, chunks_prompts=chunks, workflow=workflow.name, unused=unused)
    return iter(bare.with_each_choice_of(keyed))


def _never_beside(offer: Offer, name: str) -> frozenset[str]:
    """The files that no workflow takes together with this one. The blocks would ignore one of the two."""
    declared = [workflow.declared for workflow in offer.workflows]
    files = {other for each in declared for other in each if annotations.takes_media(each[other])}
    return frozenset(files.difference(*(each for each in declared if name in each)))


def _usable(declared: dict[str, Parameter], pipeline: Any) -> dict[str, Parameter]:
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


def _stand_ins(offer: Offer) -> dict[str, Any]:
    absent = modular_blocks.WITHOUT_COMPONENT.keys() & offer.blocks.component_names - offer.components.keys()
    return {name: value for each in absent for name, value in modular_blocks.WITHOUT_COMPONENT[each].items()}


def _fixed(offer: Offer) -> dict[str, Any]:
    """The arguments that every offered workflow is selected by, and that no request can change."""
    first, *others = offer.workflows
    flags = {name: True for name in first.given if name in offer.inputs.flags}
    return {
        name: value
        for name, value in (first.fixed | flags).items()
        if all(each.given.get(name) == value for each in others)
    }


def _check_offered(offer: Offer, arguments: Mapping[str, Any]) -> None:
    """Refuse arguments that select a workflow which is not offered. Its components may not be loaded."""

    def rank(workflow: Workflow) -> int:
        given = workflow.given.keys() - {"prompt"}
        selected = all(arguments.get(name) is not None and arguments[name] is not False for name in given)
        return len(given) if selected and not workflow.fixed else -1

    best = max(offer.workflows, key=rank)
    for workflow, why in offer.withheld:
        if rank(workflow) > rank(best) and (names := sorted(workflow.given.keys() - best.given.keys())):
            raise refuse(names[0], f"asks for the workflow {workflow.name}, and {why}. Leave it out.")
