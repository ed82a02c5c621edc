"""Requests that fail, or go wrong in silence, in plain diffusers."""

import time

import diffusers
import numpy as np
import pytest
from PIL import Image

from diffusion_worker.compat.pipeline_repairs import repaired
from tests import unusual_pipelines as unusual
from tests import zoo
from tests.support import levels_apart
from tests.worker.harness import BOTH, PHOTO, difference, generate, load_plain, plain, started
from tests.worker.in_process import png, served
from tests.zoo import PICTURE, PROMPT

pytestmark = pytest.mark.slow
WHITE = Image.new("L", PHOTO.size, "white")
EDIT = {"prompt": PROMPT, "image": PHOTO, "num_inference_steps": 4, "strength": 0.5}


@pytest.mark.parametrize("offload", [BOTH, BOTH | {"mode": "module"}])
def test_clip_skip_gives_the_image_of_an_encoder_without_its_last_layer(offload, saved):
    folder = saved(unusual.stable_diffusion)
    unguided = PICTURE | {"guidance_scale": 1}  # diffusers skips no layer for the negative prompt.
    with started(folder, offload=offload) as rank_worker:
        ours, unskipped = (generate(rank_worker, unguided | more) for more in ({"clip_skip": 1}, {}))
    theirs = load_plain(folder)
    del theirs.text_encoder.encoder.layers[-1]
    assert difference(ours, plain(theirs, unguided)) <= 1e-4
    assert difference(ours, unskipped) > 1e-2


@pytest.mark.parametrize("cached", [True, False])
@pytest.mark.parametrize("scale_2", [3.0, 1.0])
@pytest.mark.sample("3.0-True")
def test_modular_wan_runs_without_guidance_for_one_expert_or_both(scale_2, cached, saved):
    """In plain diffusers, a scale just above 1 stands in for the scale that fails."""
    folder, arguments = saved("modular-wan22"), zoo.VIDEO | {"guidance_scale_2": scale_2}
    expected = plain(load_plain(folder), arguments | {"guidance_scale": 1 + 1e-6})
    with started(folder, offload=BOTH, cache={"promptEmbeddings": cached}) as rank_worker:
        assert difference(generate(rank_worker, arguments | {"guidance_scale": 1.0}), expected) <= 1e-4


def test_playground_inpaints_a_whole_image_as_its_img2img_pipeline_does(saved):
    folder = saved(unusual.playground)
    with served(folder) as model:
        files = {"image": png(PHOTO), "mask": png(WHITE)}
        ours = model.result(files, num_inference_steps=4, strength=0.5, guidance_scale=5)
    img2img = diffusers.StableDiffusionXLImg2ImgPipeline(**load_plain(folder).components)
    assert levels_apart(ours.astype(int), plain(img2img, EDIT)) <= 1


def test_a_pipeline_that_forgets_the_latents_statistics_altogether_gets_them(saved):
    base = load_plain(saved(unusual.playground))
    parts = base.components | {"controlnet": unusual.controlnet(base.unet)}  # A new one changes nothing.
    pipeline = diffusers.StableDiffusionXLControlNetInpaintPipeline(**parts)
    with repaired(pipeline):
        ours = plain(pipeline, EDIT | {"mask_image": WHITE, "control_image": PHOTO})
    img2img = diffusers.StableDiffusionXLImg2ImgPipeline(**base.components)
    assert difference(ours, plain(img2img, EDIT)) <= 1e-3


def test_chroma_inpaints_and_reads_its_negative_prompt(saved):
    folder, mask = saved(unusual.chroma), WHITE.copy()
    mask.paste(0, (0, 0, 16, 32))
    with served(folder) as model:
        ours = model.result({"image": png(PHOTO), "mask": png(mask)}, strength=1, negative_prompt="fog")
        assert "true_cfg_scale" not in model.card()["tasks"]["inpaint"]["fields"]
    theirs = diffusers.ChromaInpaintPipeline(**load_plain(folder).components)
    theirs.transformer.register_to_config(guidance_embeds=False)
    given = {"image": PHOTO, "mask_image": mask, "strength": 1, "negative_prompt": "fog"}
    assert levels_apart(ours.astype(int), plain(theirs, PICTURE | given | {"num_inference_steps": 2})) <= 1


@pytest.fixture(scope="module")
def pixart():
    return zoo.pixart_sigma()


def test_a_long_caption_is_cleaned_to_the_same_words(pixart):
    caption = " ".join(np.random.default_rng(0).choice(["A", "small", "boat", "#12", "river."], 2000))
    expected = pixart._clean_caption(caption)
    with repaired(pixart):
        assert pixart._clean_caption(caption).split() == expected.split()


@pytest.mark.parametrize("unit", ["a.", " .", "a1", "a.a.a.a.a.<b >"])
def test_no_caption_takes_long_to_clean(unit, pixart):
    began = time.process_time()
    with repaired(pixart):
        pixart._clean_caption(unit * (32_000 // len(unit)))
    assert time.process_time() - began < 2
