"""The modular families that make video without sound, and Cosmos 3, where sound is optional."""

import diffusers as d
import transformers as t

from tests import zoo
from tests.modular_zoo import parts
from tests.modular_zoo.family import Family
from tests.zoo import FLOW, LAYERS, PROMPT, WIDTH, heads

_WAN_SIZES = {"num_layers": LAYERS, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 37}
_VISION_SIZES = {"intermediate_size": 16, "num_attention_heads": 2, "num_hidden_layers": LAYERS}
# The guardrails are packages with large models of their own.
_UNCHECKED = {"enable_safety_checker": False}


def _wan_parts():
    return dict(zip(("tokenizer", "text_encoder", "vae", "scheduler"), zoo.wan_parts(), strict=True))


def _wan22_vae():
    """The VAE of Wan 2.2 5B, which patches its input and so shrinks each side 16 times."""
    patches = {"patch_size": 2, "in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}
    statistics = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return d.AutoencoderKLWan(
        base_dim=8, dim_mult=[1] * 4, num_res_blocks=1, is_residual=True, **patches, **statistics
    )


def wan21():
    return parts.own(zoo.wan21())


def wan22():
    return parts.own(zoo.wan22())


def wan21_image_to_video():
    return parts.own(zoo.wan_image_to_video())


def wan21_first_and_last_frame():
    """Its DiT has a position for each of the 5 tokens of both images."""
    sizes = {"in_channels": 12, "image_dim": WIDTH, "added_kv_proj_dim": WIDTH, "pos_embed_seq_len": 10}
    return wan21_image_to_video() | {"transformer": zoo.wan_transformer(**sizes)}


def wan22_image_to_video():
    experts = {name: zoo.wan_transformer(in_channels=12) for name in ("transformer", "transformer_2")}
    return _wan_parts() | experts | {"boundary_ratio": 0.9}


def wan22_vace():
    sizes = {"in_channels": 4, "out_channels": 4, "vace_layers": [0, 1, 3], "vace_in_channels": 2 * 4 + 64}
    return _wan_parts() | {
        name: d.WanVACETransformer3DModel(**_WAN_SIZES, **sizes, **heads())
        for name in ("transformer", "transformer_2")
    }


def wan_animate_2():
    # The DiT's class fixes the width of the image encoder, and the pipeline fixes the size of its input.
    config = t.CLIPVisionConfig(hidden_size=1280, image_size=224, patch_size=14, **_VISION_SIZES)
    transformer = d.WanAnimate2Transformer3DModel(in_dim=12, out_dim=4, dim=WIDTH, num_heads=2, **_WAN_SIZES)
    scheduler = d.DPMSolverMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True)
    models = {"image_encoder": t.CLIPVisionModel(config), "transformer": transformer}
    return _wan_parts() | models | {"scheduler": scheduler}


def pan2():
    transformer = d.PAN2Transformer3DModel(
        in_channels=9,
        out_channels=4,
        num_layers=LAYERS,
        num_refiner_layers=2,
        mlp_ratio=2.0,
        text_embed_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
        **heads(),
    )
    return _UNCHECKED | {
        "text_encoder": t.Qwen3_5TextModel(t.Qwen3_5TextConfig(**parts.qwen35_text_sizes())),
        "tokenizer": parts.qwen_tokenizer(),
        "transformer": transformer,
        "vae": _wan22_vae(),
        "scheduler": FLOW(shift=7.0),
    }


def ltx_video():
    """The pipeline rounds an image's sides to multiples of 32, so the VAE shrinks them as much."""
    both = {"block_out_channels": (8,) * 4, "layers_per_block": (1,) * 5}
    decoder = {f"decoder_{name}": value for name, value in both.items()}
    return parts.own(zoo.ltx_video()) | {"vae": d.AutoencoderKLLTXVideo(latent_channels=8, **both, **decoder)}


def _helios(scheduler):
    sizes = {"in_channels": 4, "out_channels": 4, "rope_dim": (4, 6, 6)}
    transformer = d.HeliosTransformer3DModel(**_WAN_SIZES, **sizes, **heads())
    return _wan_parts() | {"transformer": transformer, "scheduler": scheduler}


def helios():
    return _helios(d.HeliosScheduler(stages=1, stage_range=[0, 1], use_dynamic_shifting=True))


def helios_pyramid(gamma=0.25):
    """On a CPU, plain diffusers fails with the published gamma, which is a third."""
    return _helios(d.HeliosScheduler(gamma=gamma, use_dynamic_shifting=True))


def helios_distilled():
    return _helios(d.HeliosDMDScheduler(gamma=0.25, use_dynamic_shifting=True))


def hunyuan_video_15():
    transformer = d.HunyuanVideo15Transformer3DModel(
        in_channels=9,
        out_channels=4,
        num_layers=LAYERS,
        text_embed_dim=WIDTH,
        text_embed_2_dim=WIDTH,
        image_embed_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
        target_size=32,
        **heads(),
    )
    glyphs = t.T5Config(vocab_size=384, d_model=WIDTH, d_kv=16, d_ff=37, num_layers=LAYERS, num_heads=2)
    vision = t.SiglipVisionConfig(hidden_size=WIDTH, image_size=32, **_VISION_SIZES)
    vae = d.AutoencoderKLHunyuanVideo15(latent_channels=4, block_out_channels=(8,) * 5, layers_per_block=1)
    return {
        "text_encoder": t.Qwen2_5_VLTextModel(t.Qwen2_5_VLTextConfig(**parts.qwen_text_sizes())),
        "tokenizer": parts.qwen_tokenizer(),
        "text_encoder_2": t.T5EncoderModel(glyphs),
        "tokenizer_2": t.ByT5Tokenizer(),
        "image_encoder": t.SiglipVisionModel(vision),
        "feature_extractor": t.SiglipImageProcessor(size={"height": 32, "width": 32}),
        "transformer": transformer,
        "vae": vae,
        "scheduler": FLOW(shift=5.0),
    }


def _cosmos(**options):
    sizes = {"latent_channel": 4, "patch_latent_dim": 16, "rope_axes_dim": [4, 2, 2], "dtype": "float32"}
    transformer = d.Cosmos3OmniTransformer(**zoo.decoder_sizes(), **sizes, **options)
    return _UNCHECKED | {
        "text_tokenizer": parts.qwen_tokenizer(),
        "transformer": transformer,
        "vae": _wan22_vae(),
    }


def cosmos3():
    sound = d.Cosmos3AVAEAudioTokenizer(vocoder_input_dim=4, dec_dim=2, encoder_enabled=False)
    scheduler = _wan_parts()["scheduler"]
    return _cosmos(sound_gen=True, sound_dim=4) | {"sound_tokenizer": sound, "scheduler": scheduler}


def cosmos3_distilled():
    return _cosmos() | {"scheduler": FLOW(stochastic_sampling=True), "distilled_sigmas": [1.0, 0.9, 0.6]}


def _family(title, pipeline, build, workflows, **options):
    return Family(title, f"{pipeline}ModularPipeline", build, workflows, output="videos", **options)


def _clip(frames, side=32):
    return [parts.photo(seed, (side, side)) for seed in range(frames)]


def _from_each_input(text, side=32, frames=9):
    return {
        "text2video": text,
        "image2video": text | {"image": parts.photo(size=(side, side))},
        "video2video": text | {"video": _clip(frames, side)},
    }


_CANVAS = {"prompt": PROMPT, "width": 32, "height": 32}
_TEXT = zoo.VIDEO
_IMAGE = _TEXT | {"image": parts.photo()}
# The driving video takes two segments.
_DRIVEN = _CANVAS | {"image": parts.photo(), "driving_video": _clip(9), "segment_frame_length": 5}
_DRIVEN |= {"num_inference_steps": 2, "fps": 8}
# Helios needs a whole chunk of 33 frames, and sides that its three stages can halve.
_CHUNK = {"prompt": PROMPT, "width": 64, "height": 64, "num_frames": 33}
_STAGES = _CHUNK | {"pyramid_num_inference_steps_list": [2, 2, 2]}
_COSMOS = _from_each_input(_TEXT)
_ACTIONS = ("action_policy", "action_forward_dynamics", "action_inverse_dynamics")
FAMILIES = {
    "modular-wan21": _family("Wan 2.1", "Wan", wan21, {"text2video": _TEXT}, everyday=True),
    "modular-wan22": _family("Wan 2.2", "Wan22", wan22, {"text2video": _TEXT}),
    "modular-wan21-i2v": _family(
        "Wan 2.1 image-to-video",
        "WanImage2Video",
        wan21_image_to_video,
        {"image2video": _IMAGE},
        unserved={"flf2v": "It needs the first-and-last-frame checkpoint."},
    ),
    "modular-wan21-flf2v": _family(
        "Wan 2.1 first and last frame",
        "WanImage2Video",
        wan21_first_and_last_frame,
        {"flf2v": _IMAGE | {"last_image": parts.photo(1)}},
        unserved={"image2video": "It needs the image-to-video checkpoint."},
    ),
    "modular-wan22-i2v": _family(
        "Wan 2.2 image-to-video", "Wan22Image2Video", wan22_image_to_video, {"image2video": _IMAGE}
    ),
    "modular-wan22-vace": _family(
        "Wan 2.2 VACE",
        "Wan22Vace",
        wan22_vace,
        {
            "text2video": _TEXT,
            "references": _TEXT | {"reference_images": [parts.photo(), parts.photo(1)]},
            "inpainting": _TEXT | {"video": _clip(9), "mask": [parts.mask()] * 9},
        },
    ),
    "modular-wan-animate-2": _family("Wan-Animate-2", "WanAnimate2", wan_animate_2, {"animate": _DRIVEN}),
    "modular-wan-animate-2-distilled": _family(
        "Wan-Animate-2, distilled", "WanAnimate2Distilled", wan_animate_2, {"animate": _DRIVEN}
    ),
    "modular-pan2": _family(
        "PAN2",
        "PAN2",
        pan2,
        # Its own negative prompt fills 1,536 tokens.
        {"t2v": _TEXT | {"negative_prompt": "blur"}, "i2v": _IMAGE | {"negative_prompt": "blur"}},
        everyday=True,
    ),
    "modular-ltx-video": _family("LTX-Video", "LTX", ltx_video, {"text2video": _TEXT, "image2video": _IMAGE}),
    "modular-helios": _family(
        "Helios", "Helios", helios, _from_each_input(_CHUNK | {"num_inference_steps": 2}, 64, 33)
    ),
    "modular-helios-pyramid": _family(
        "Helios-Mid", "HeliosPyramid", helios_pyramid, _from_each_input(_STAGES, 64, 33)
    ),
    "modular-helios-distilled": _family(
        "Helios-Distilled",
        "HeliosPyramidDistilled",
        helios_distilled,
        _from_each_input(_STAGES | {"guidance_scale": 1.0}, 64, 33),
    ),
    "modular-hunyuan-video-15": _family(
        "HunyuanVideo 1.5",
        "HunyuanVideo15",
        hunyuan_video_15,
        # Only words in quotes reach the second text encoder.
        {"text2video": _TEXT | {"prompt": 'a boat named "Ada"'}, "image2video": _IMAGE},
    ),
    "modular-cosmos3": _family(
        "Cosmos 3",
        "Cosmos3Omni",
        cosmos3,
        _COSMOS
        | {f"{name}_with_sound": each | {"enable_sound": True} for name, each in _COSMOS.items()}
        | {"text2image": _TEXT | {"num_frames": 1}},
        unserved=dict.fromkeys(_ACTIONS, "A robot's actions are neither an input nor an output of the API."),
    ),
    "modular-cosmos3-distilled": _family(
        "Cosmos 3, distilled",
        "Cosmos3Distilled",
        cosmos3_distilled,
        _from_each_input(_CANVAS | {"num_frames": 9}) | {"text2image": _CANVAS | {"num_frames": 1}},
    ),
}
