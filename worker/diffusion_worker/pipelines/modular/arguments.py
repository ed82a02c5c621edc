"""Turns a request's arguments into those of a call of a modular pipeline."""

from collections.abc import Mapping
from typing import Any

from diffusion_worker.pipelines import controlnets
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.facts import modular_blocks
from diffusion_worker.pipelines.modular import guiders
from diffusion_worker.pipelines.modular.workflows import Offer, Workflow
from diffusion_worker.request_error import refuse


def translate(offer: Offer, form: CallForm, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """A request's arguments, with the names and types that the blocks take."""
    own = offer.stand_ins | form.with_own_inputs(arguments) | offer.fixed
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
