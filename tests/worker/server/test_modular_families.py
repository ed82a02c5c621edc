"""Every modular family streams its weights, and gives plain diffusers' output over HTTP."""

import numpy as np
import pytest
import torch

from tests.modular_zoo import FAMILIES, load_plain, plain
from tests.modular_zoo.forms import output
from tests.support import levels_apart
from tests.worker.in_process import served
from tests.worker.strategies import STRATEGIES

pytestmark = pytest.mark.slow
RING_SLOTS = 3


def check(worker, pipeline, family, workflow, **changes):
    expected = plain(pipeline, family.workflows[workflow] | changes)
    ours = output(worker, family, workflow, **changes)
    assert ours.shape == expected.shape, workflow
    assert expected.std() > 0.01, "a flat picture would match anything"
    assert levels_apart(ours, expected) <= 1, (workflow, changes)
    return ours


def own_guidance(pipeline):
    """What a request can set of the guidance. A distilled pipeline may have none."""
    takes = {
        *pipeline.default_call_parameters,
        *(["guidance_scale"] if "guider" in pipeline.components else []),
    }
    if pipeline.config.get("distilled_sigmas"):  # It declares guidance_scale only to refuse it.
        takes.remove("guidance_scale")
    asked = {"guidance_scale": 2.25, "negative_prompt": "dull and dark"}
    return {name: value for name, value in asked.items() if name in takes}


def cases(everyday):
    return [
        pytest.param(name, marks=() if everyday(family) else pytest.mark.exhaustive)
        for name, family in FAMILIES.items()
    ]


@pytest.mark.parametrize("name", cases(lambda family: family.everyday))
def test_a_streamed_family_gives_the_plain_output_in_every_workflow(name, saved):
    family, pipeline = FAMILIES[name], load_plain(saved(name))
    with served(saved(name)) as worker:
        warm = worker.report()
        asked, usual = own_guidance(pipeline), {}
        for workflow in family.workflows:
            if asked:
                check(worker, pipeline, family, workflow, **asked)
            # The defaults come second, so that a guider that outlived its request would show.
            usual[workflow] = check(worker, pipeline, family, workflow)
        if "guidance_scale" in asked:  # Diffusers itself may ignore it, and would then match.
            first = next(iter(family.workflows))
            guided = output(worker, family, first, guidance_scale=asked["guidance_scale"])
            assert not np.array_equal(guided, usual[first]), "guidance_scale changed nothing"
            output(worker, family, first, guidance_scale=1)  # Some blocks fail without guidance.
        report = worker.report()

    assert (report.pipeline, report.backend, report.fallback_reasons) == (family.pipeline, "layer_wise", [])
    assert {"dit"} <= {part.role for part in report.components}
    for before, part in zip(warm.components, report.components, strict=True):
        if part.role in ("dit", "text_encoder"):
            assert part.backing == "checkpoint_mmap", part
            assert part.blocks > RING_SLOTS, part
            assert part.streamed_bytes > before.streamed_bytes, part


@pytest.mark.exhaustive
@pytest.mark.parametrize("strategy", ["none", "module", "layer unpinned", "resident"])
@pytest.mark.parametrize("name", FAMILIES)
def test_other_offload_settings_give_the_plain_output(name, strategy, saved):
    family, (fields, backend, _) = FAMILIES[name], STRATEGIES[strategy]
    with served(saved(name), **{"offload": None} | fields) as worker:
        check(worker, load_plain(saved(name)), family, next(iter(family.workflows)))
        assert (worker.report().backend, worker.fallbacks) == (backend, [])


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FAMILIES)
def test_bfloat16_beside_a_float32_vae_gives_nearly_the_plain_output(name, saved):
    """Many blocks hand a tensor to a component without casting it, so plain diffusers needs one dtype."""
    family, pipeline = FAMILIES[name], load_plain(saved(name), dtype=torch.bfloat16)
    with served(saved(name), model={"dtype": "bfloat16"}) as worker:
        for workflow, arguments in family.workflows.items():
            ours, theirs = output(worker, family, workflow), plain(pipeline, arguments)
            assert np.corrcoef(ours.ravel(), theirs.ravel())[0, 1] > 0.9, workflow
