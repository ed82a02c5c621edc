"""The call forms of a modular pipeline's workflows."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from diffusion_worker.pipelines import annotations, controlnets, media_inputs
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.facts import modular_blocks
from diffusion_worker.pipelines.media_inputs import UPLOADS, Input
from diffusion_worker.pipelines.modular import guiders, inputs, parameters
from diffusion_worker.pipelines.modular.workflows import Offer, Workflow
from diffusion_worker.pipelines.prompts import long_prompts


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
        declared[task] = parameters.usable(
            parameters.of_workflows(offer, [workflow for workflow, _ in alike], own), pipeline
        )
        if (offer.blocks.model_name, task) in modular_blocks.SIZED_BY_IMAGE:
            del declared[task]["width"], declared[task]["height"]
        files[task] = {arg.key: arg for _, form in alike for arg in (*form.inputs, *form.optional)}
    merged: dict[tuple[str, ...], CallForm] = {}
    for _, form in pairs:
        keys = tuple(arg.key for arg in form.inputs)
        optional = tuple(arg for key, arg in files[form.task].items() if key not in (*keys, *UPLOADS))
        merged.setdefault(keys, replace(form, declared=declared[form.task], optional=optional))
    return list(merged.values())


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
    keyed = [_with_rules(offer, workflow, arg) for arg in keyed]
    if any(arg.key.startswith("control") for arg in keyed):
        keyed = controlnets.with_copies(keyed, pipeline)
    chunks = long_prompts.suits_models(pipeline)
    bare = CallForm(pipeline, {}, chunks_prompts=chunks, workflow=workflow.name, unused=unused)
    return iter(bare.with_each_choice_of(keyed))


def _with_rules(offer: Offer, workflow: Workflow, arg: Input) -> Input:
    if arg.media.kind == "reference":
        arg = replace(arg, rules=inputs.reference_rules(workflow.path, arg.media.name))
    return replace(arg, excludes=_never_beside(offer, arg.media.name))


def _never_beside(offer: Offer, name: str) -> frozenset[str]:
    """The files that no workflow takes together with this one. The blocks would ignore one of the two."""
    declared = [workflow.declared for workflow in offer.workflows]
    files = {other for each in declared for other in each if annotations.takes_media(each[other])}
    return frozenset(files.difference(*(each for each in declared if name in each)))
