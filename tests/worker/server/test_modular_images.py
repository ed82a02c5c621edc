"""Requests that a modular image pipeline would ignore in part, or fail on, if they reached it as they are."""

from dataclasses import replace

import numpy as np
import pytest
from diffusers import Ideogram4PromptEnhancerHead

from diffusion_worker.pipelines.outputs import Output
from tests.modular_zoo import FAMILIES, images, load_plain, parts, plain
from tests.modular_zoo.forms import form_for
from tests.support import levels_apart
from tests.worker.in_process import png, served
from tests.zoo import PROMPT, WIDTH

pytestmark = pytest.mark.slow
ASKED = {"prompt": PROMPT, "num_inference_steps": 2}
SMALL = {"width": 32, "height": 32}


def test_stable_diffusion_3_is_guided_without_a_negative_prompt(saved):
    with served(saved("modular-sd3")) as worker:
        ours = worker.result({}, size="32x32", guidance_scale=3)
        by_default = worker.result({}, size="32x32")
        listed = worker.card()["tasks"]["generate"]["defaults"]["guidance_scale"]
    pipeline, arguments = load_plain(saved("modular-sd3")), ASKED | SMALL | {"negative_prompt": ""}
    assert levels_apart(ours, plain(pipeline, arguments | {"guidance_scale": 3})) <= 1
    assert levels_apart(by_default, plain(pipeline, arguments | {"guidance_scale": listed})) <= 1


def test_z_image_makes_any_multiple_of_16(saved):
    with served(saved("modular-z-image")) as worker:
        ours = worker.result({}, size="48x16")
    expected = plain(load_plain(saved("modular-z-image")), ASKED | {"width": 48, "height": 16})
    assert levels_apart(ours, expected) <= 1


def test_kontext_edits_at_the_size_that_is_asked_for(saved):
    with served(saved("modular-flux-kontext")) as worker:
        ours = worker.result(
            {"image": png(parts.photo())}, size="64x32", extra_params={"_auto_resize": False}
        )
    assert ours.shape == (1, 32, 64, 3)


def test_a_schedule_in_the_index_is_said_to_overrule_the_steps(saved):
    with served(saved("modular-qwen-image21-turbo")) as worker:
        reply = worker.post({}, size="32x32", num_inference_steps=20)
    assert (reply.status_code, reply.headers["Warning"]) == (
        200,
        '299 - "num_inference_steps has no effect on this model."',
    )


@pytest.mark.exhaustive
def test_qwen_image_edit_inpaints_a_small_image_at_its_own_size(saved):
    files = {"image": png(parts.photo(size=(96, 64))), "mask": png(parts.mask((96, 64)))}
    with served(saved("modular-qwen-image-edit")) as worker:
        assert worker.result(files).shape == (1, 832, 1248, 3)


def ideogram4_with_a_prompt_upsampler():
    head = Ideogram4PromptEnhancerHead(WIDTH, 300).requires_grad_(False)
    # With random weights, its caption would never end.
    head.lm_head.weight[parts.qwen_text_sizes()["eos_token_id"]] *= 1000

    return images.ideogram4() | {"prompt_enhancer_head": head}


@pytest.mark.exhaustive
def test_ideogram_4_upsamples_a_prompt_with_its_streamed_text_encoder(saved):
    family = replace(
        FAMILIES["modular-ideogram4"], build=ideogram4_with_a_prompt_upsampler, keep=("prompt_enhancer_head",)
    )
    flags = {"prompt_upsampling": True}
    with served(saved(family), model={"workflows": ["prompt_upsampling"]}) as worker:
        files, fields = form_for(family, "text2image", **flags)
        ours = worker.result(files, **fields)
    assert levels_apart(ours, plain(load_plain(saved(family)), family.arguments | flags)) <= 1


def test_layers_that_come_in_unequal_groups_keep_their_order():
    layers = np.random.default_rng(0).random((4, 8, 8, 4))
    output = Output.of([layers[:3], layers[3:]], "images", {}, None, False)
    assert not output.video
    np.testing.assert_array_equal(output.pixels, layers)
