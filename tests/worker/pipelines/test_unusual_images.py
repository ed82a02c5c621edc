"""Image pipelines that take their size from an image, or whose arguments have rules of their own."""

import diffusers as d
import pytest
import transformers as t

from diffusion_api.reasons import Reason
from diffusion_worker.pipelines.standard.forms import forms_of, translate
from diffusion_worker.request_error import RequestError
from tests import zoo
from tests.worker.harness import PHOTO, difference, load_plain, params_of, plain, reasons, started

pytestmark = pytest.mark.slow
EDIT = {"prompt": zoo.PROMPT, "num_inference_steps": 2}


def unet(**options):
    return d.UNet2DConditionModel(
        sample_size=32,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        cross_attention_dim=zoo.WIDTH,
        **options,
    )


def upscaler():
    """It doubles each side."""
    parts = zoo.vae(scaling_factor=0.08333), zoo.clip(), zoo.clip_tokenizer()
    model = unet(in_channels=7, num_class_embeds=100)
    return d.StableDiffusionUpscalePipeline(*parts, model, d.DDPMScheduler(), d.DDIMScheduler())


def short_side_of_32():
    """It scales any image to that, so a small one comes back enlarged."""
    scheduler = d.DDPMScheduler(variance_type="learned_range")
    parts = zoo.t5_tokenizer(), zoo.t5(), unet(in_channels=3, out_channels=6), scheduler
    return d.IFImg2ImgPipeline(*parts, None, None, None, requires_safety_checker=False)


def test_the_size_of_an_upscalers_request_is_that_of_its_output(saved):
    folder, images = saved(upscaler), {"image": PHOTO}
    theirs = plain(load_plain(folder), EDIT | images)
    with started(folder) as rank_worker:
        for size in (None, "64x64"):
            ours = rank_worker.runner.run_unchecked(params_of(rank_worker, images, size=size, **EDIT))
            assert difference(ours, theirs) <= 1e-4
        assert rank_worker.runner.run(params_of(rank_worker, images, size="48x32", **EDIT)).shape[1:3] == (
            32,
            48,
        )
        with pytest.raises(RequestError, match="multiple of 4"):
            params_of(rank_worker, images, size="34x32", **EDIT)
        with pytest.raises(RequestError, match="too large to enlarge 2 times"):
            params_of(rank_worker, {"image": PHOTO.resize((2048, 2048))}, **EDIT)


def test_a_pipeline_that_chooses_its_own_size_is_no_upscaler_and_gives_no_other_size_than_asked(saved):
    folder, images = saved(short_side_of_32), {"image": PHOTO.resize((64, 64))}
    with started(folder) as rank_worker:
        assert rank_worker.capabilities.enlargement == 1
        assert rank_worker.runner.run(params_of(rank_worker, images, **EDIT)).shape[1:3] == (32, 32)
        rank_worker.runner.on_step = lambda: pytest.fail("The size should be refused before any step.")
        with pytest.raises(RequestError, match="Try 32x32"):
            rank_worker.runner.run(params_of(rank_worker, images, size="64x64", **EDIT))


def json_prompts():
    transformer = d.BriaFiboTransformer2DModel(
        in_channels=4,
        num_layers=2,
        num_single_layers=2,
        joint_attention_dim=2 * zoo.WIDTH,
        text_encoder_dim=zoo.WIDTH,
        axes_dims_rope=[4, 6, 6],
        **zoo.heads(),
    )
    autoencoder = d.AutoencoderKLWan(
        base_dim=8,
        z_dim=4,
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
        in_channels=12,
        out_channels=12,
        patch_size=2,
        scale_factor_spatial=16,
    )
    encoder = t.SmolLM3ForCausalLM(t.SmolLM3Config(**zoo.decoder_sizes(), pad_token_id=0))
    return d.BriaFiboEditPipeline(transformer, zoo.FLOW(), autoencoder, encoder, zoo.t5_tokenizer())


@pytest.mark.parametrize("told", [False, True])
def test_a_pipeline_whose_prompt_has_a_format_is_served_and_refuses_other_prompts(told, saved):
    folder, images = saved(json_prompts), {"image": PHOTO}
    texts = {"prompt": '{"edit_instruction": "add a sail"}', "negative_prompt": "fog"}
    with started(folder, serving={"warmup": {"params": texts if told else {}}}) as rank_worker:
        assert reasons(rank_worker) == ([] if told else [(Reason.WARMUP_SKIPPED, None)])
        ours = rank_worker.runner.run_unchecked(params_of(rank_worker, images, **EDIT | texts))
        with pytest.raises(RequestError, match="valid edit JSON") as refusal:
            rank_worker.runner.run(params_of(rank_worker, images, **EDIT))
    assert refusal.value.status == 400
    theirs = plain(load_plain(folder), EDIT | texts | images | {"width": 32, "height": 32})
    assert difference(ours, theirs) <= 1e-4


def scheduled_guidance():
    """Its default guidance is a schedule of 48 steps."""
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10_000.0}
    vision = {
        "depth": 1,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": zoo.WIDTH,
    }
    config = t.Qwen3VLConfig(
        text_config=zoo.decoder_sizes(36) | {"rope_parameters": rope}, vision_config=vision
    )
    sizes = {"in_channels": 16, "intermediate_size": 32, "adaln_dim": 16, "llm_features_dim": 13 * zoo.WIDTH}
    dits = [
        d.Ideogram4Transformer2DModel(num_layers=2, mrope_section=(4, 2, 2), **sizes, **zoo.heads())
        for _ in range(2)
    ]
    parts = zoo.vae(d.AutoencoderKLFlux2), t.Qwen3VLModel(config), zoo.byte_tokenizer()
    return d.Ideogram4Pipeline(zoo.FLOW(), *parts, *dits)


def test_guidance_scale_takes_the_place_of_a_default_schedule(saved):
    folder, short = saved(scheduled_guidance), {"max_sequence_length": 32}
    fields = EDIT | {"guidance_scale": 4.0}
    with started(folder, serving={"warmup": {"params": short}}) as rank_worker:
        ours = rank_worker.runner.run_unchecked(
            params_of(rank_worker, size="16x16", extra_params=short, **fields)
        )
    arguments = fields | short | {"width": 16, "height": 16, "guidance_schedule": None}
    assert difference(ours, plain(load_plain(folder), arguments)) <= 1e-4


def two_step_sprint():
    sizes = {
        "in_channels": 4,
        "out_channels": 4,
        "cross_attention_dim": zoo.WIDTH,
        "caption_channels": zoo.WIDTH,
    }
    transformer = d.SanaTransformer2DModel(
        num_layers=2,
        num_cross_attention_heads=2,
        cross_attention_head_dim=16,
        guidance_embeds=True,
        **sizes,
        **zoo.heads(),
    )
    stages = {"block_out_channels": (8, 8), "layers_per_block": (1, 1), "qkv_multiscales": ((), ())}
    both = {f"{half}_{name}": value for half in ("encoder", "decoder") for name, value in stages.items()}
    parts = t.Gemma2Model(t.Gemma2Config(**zoo.decoder_sizes())), d.AutoencoderDC(latent_channels=4, **both)
    return d.SanaSprintPipeline(zoo.byte_tokenizer(), *parts, transformer, d.SCMScheduler())


def test_a_default_timestep_that_suits_only_two_steps_is_unset_for_more(saved):
    folder, fields = saved(two_step_sprint), EDIT | {"num_inference_steps": 4}
    extra = {"use_resolution_binning": False}
    with started(folder) as rank_worker:
        ours = rank_worker.runner.run_unchecked(
            params_of(rank_worker, size="32x32", extra_params=extra, **fields)
        )
    arguments = zoo.PICTURE | fields | extra | {"intermediate_timesteps": None}
    assert difference(ours, plain(load_plain(folder), arguments)) <= 1e-4


def test_an_upload_goes_as_a_list_to_an_argument_with_a_plural_name():
    class Bare(d.OmniGenPipeline):
        """It has no components, since only the signature of the call matters here."""

        components = config = property(lambda _: {})

        def __init__(self):
            pass

    edit = next(form for form in forms_of(Bare()) if form.task == "edit")
    assert translate(edit, {"image": PHOTO}) == {"input_images": [PHOTO]}


def test_a_budget_is_measured_at_the_trained_size_where_the_image_gives_the_size(saved):
    with started(saved(upscaler), {"type": "emulated", "memoryBudget": "1Gi"}) as rank_worker:
        assert rank_worker.report().budget.max_pixels >= 64 * 64


def test_a_side_beyond_the_table_of_positions_is_refused(saved):
    folder = saved("sd3")
    with started(folder) as rank_worker:
        assert rank_worker.runner.run(params_of(rank_worker, size="128x16", **EDIT)).shape[1:3] == (
            16,
            128,
        )
        with pytest.raises(RequestError, match="no side may be above 128"):
            params_of(rank_worker, size="132x16", **EDIT)
