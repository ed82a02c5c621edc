"""The modular families that make images."""

import diffusers as d
import transformers as t

from tests import zoo
from tests.modular_zoo import parts
from tests.modular_zoo.family import Family
from tests.zoo import FLOW, LAYERS, PICTURE, WIDTH, decoder_sizes, heads

_ROPE = (4, 6, 6)
_QWEN = {
    "in_channels": 16,
    "out_channels": 4,
    "joint_attention_dim": WIDTH,
    "axes_dims_rope": _ROPE,
} | heads()


def _vae(kind=d.AutoencoderKL, **options):
    """It scales by eight, as the published ones do, since the blocks' image processors assume so."""
    return zoo.vae(kind, stages=4, layers_per_block=1, **options)


def _mistral3(kind, layers):
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    text = {"model_type": "mistral"} | decoder_sizes(layers)
    return kind(t.Mistral3Config(text_config=text, vision_config={"model_type": "pixtral"} | vision))


def flux():
    return parts.own(zoo.flux()) | {"vae": zoo.vae(stages=4, shift_factor=0.1)}


def _flux2(encoder, **options):
    return {
        "text_encoder": encoder,
        "tokenizer": zoo.byte_tokenizer(),
        "transformer": zoo.flux2_transformer(**options),
        "vae": _vae(d.AutoencoderKLFlux2),
        "scheduler": FLOW(use_dynamic_shifting=True),
    }


def flux2():
    return _flux2(_mistral3(t.Mistral3ForConditionalGeneration, 30))


def flux2_klein():
    return _flux2(t.Qwen3ForCausalLM(t.Qwen3Config(**decoder_sizes(27))), guidance_embeds=False)


def _qwen35():
    rope = {"rope_type": "default", "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
    linear = {f"linear_{kind}_head_dim": 8 for kind in ("key", "value")}
    linear |= {f"linear_num_{kind}_heads": 2 for kind in ("key", "value")}
    text = parts.qwen_text_sizes() | linear | {"rope_parameters": rope}
    vision = parts.qwen_vision_sizes() | {"num_position_embeddings": 16}
    config = t.Qwen3_5Config(text_config=text, vision_config=vision, **parts.VISION_TOKEN_IDS)
    return parts.brief(t.Qwen3_5ForConditionalGeneration(config))


def flux3(**options):
    sizes = {"in_channels": 16, "cond_in_channels": 16, "joint_attention_dim": 8 * WIDTH}
    sizes |= {"num_layers": 2, "num_single_layers": 3, "timestep_channels": 16, "axes_dims_rope": (4,) * 4}
    return {
        "prompt_upsampler": _qwen35(),
        "prompt_upsampler_processor": parts.qwen3_vl_processor(),
        "text_encoder": parts.qwen3_vl(32),
        "tokenizer": parts.qwen3_vl_processor(),
        "transformer": d.Flux3Transformer2DModel(**sizes, **heads(), **options),
        "vae": _vae(d.AutoencoderKLFlux2),
    }


def flux3_distilled():
    return flux3(flow_map=True)


def anima():
    dims = dict.fromkeys(("source_dim", "target_dim", "model_dim"), WIDTH)
    conditioner = d.AnimaTextConditioner(
        num_layers=LAYERS, num_attention_heads=2, target_vocab_size=64, **dims
    )
    transformer = d.CosmosTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=LAYERS,
        text_embed_dim=WIDTH,
        adaln_lora_dim=8,
        extra_pos_embed_type=None,
        **heads(),
    )
    return {
        "text_encoder": t.Qwen3Model(t.Qwen3Config(**decoder_sizes())),
        "tokenizer": parts.qwen_tokenizer(),
        "t5_tokenizer": zoo.t5_tokenizer(),
        "text_conditioner": conditioner,
        "transformer": transformer,
        "vae": zoo.causal_vae(d.AutoencoderKLQwenImage),
        "scheduler": FLOW(shift=3.0),
    }


def sdxl():
    components = parts.own(zoo.sdxl())
    return components | {"vae": _vae()}


def sdxl_controlnet():
    components = sdxl()
    widths = {"conditioning_embedding_out_channels": (4,) * 4}
    return components | {"controlnet": d.ControlNetModel.from_unet(components["unet"], **widths)}


def sdxl_controlnet_union():
    components = sdxl()
    sizes = {"conditioning_embedding_out_channels": (4,) * 4, "num_trans_channel": 8, "num_trans_head": 2}
    controlnet = d.ControlNetUnionModel.from_config(components["unet"].config, num_proj_channel=8, **sizes)
    return components | {"controlnet": controlnet}


def sd3():
    return parts.own(zoo.sd3()) | {"vae": _vae(shift_factor=0.1)}


def _qwen_image(**options):
    return {
        "text_encoder": parts.qwen25_vl(),
        "transformer": d.QwenImageTransformer2DModel(num_layers=LAYERS, **_QWEN, **options),
        "vae": zoo.causal_vae(d.AutoencoderKLQwenImage),
        "scheduler": FLOW(use_dynamic_shifting=True),
    }


def qwen_image():
    return _qwen_image() | {"tokenizer": parts.qwen_tokenizer()}


def qwen_image_controlnet():
    return qwen_image() | {"controlnet": d.QwenImageControlNetModel(num_layers=2, **_QWEN)}


def qwen_image_edit():
    return _qwen_image() | {"processor": parts.qwen25_vl_processor()}


def qwen_image_layered():
    components = _qwen_image(use_additional_t_cond=True, use_layer3d_rope=True)
    return components | {
        "text_encoder": parts.brief(components["text_encoder"]),  # It captions an image that has no prompt.
        "tokenizer": parts.qwen_tokenizer(),
        "processor": parts.qwen25_vl_processor(),
        "vae": d.AutoencoderKLQwenImage.from_config(components["vae"].config, input_channels=4),
    }


def qwen_image21():
    sizes = {"in_channels": 4, "out_channels": 4, "context_in_dim": WIDTH, "axes_dims_rope": _ROPE}
    latents = {"z_dim": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    return {
        "text_encoder": parts.qwen3_vl(),
        # The DiT needs one token of the encoder for each 32 by 32 pixels of a reference image.
        "processor": parts.qwen3_vl_processor(tokens=2**14),
        "transformer": d.QwenImage21Transformer2DModel(num_layers=LAYERS, **sizes, **heads()),
        "vae": d.AutoencoderKLQwenImage21(
            base_dim=4, decoder_base_dim=4, dim_mult=[1] * 5, num_res_blocks=1, **latents
        ),
        "scheduler": FLOW(use_dynamic_shifting=True),
    }


def qwen_image21_turbo():
    return qwen_image21() | {"sample_sigmas": [1.0, 0.8, 0.4]}


def z_image():
    return parts.own(zoo.z_image()) | {"vae": _vae(shift_factor=0.1), "tokenizer": parts.qwen_tokenizer()}


def ernie_image():
    sizes = {"hidden_size": WIDTH, "num_attention_heads": 2, "ffn_hidden_size": 37, "text_in_dim": WIDTH}
    transformer = d.ErnieImageTransformer2DModel(
        num_layers=LAYERS, in_channels=16, out_channels=16, rope_axes_dim=_ROPE, **sizes
    )
    enhancer = t.Ministral3ForCausalLM(t.Ministral3Config(**decoder_sizes()))
    return {
        "pe": parts.brief(enhancer),
        "pe_tokenizer": parts.qwen_tokenizer(eos_token="<|im_end|>"),
        "text_encoder": _mistral3(t.Mistral3Model, LAYERS),
        "tokenizer": zoo.byte_tokenizer(),
        "transformer": transformer,
        "vae": _vae(d.AutoencoderKLFlux2),
        "scheduler": FLOW(shift=4.0),
    }


def ideogram4():
    sizes = {"in_channels": 16, "intermediate_size": 32, "adaln_dim": 16, "llm_features_dim": 13 * WIDTH}
    return {
        name: d.Ideogram4Transformer2DModel(num_layers=LAYERS, mrope_section=(4, 2, 2), **sizes, **heads())
        for name in ("transformer", "unconditional_transformer")
    } | {
        "text_encoder": parts.qwen3_vl(36, t.Qwen3VLModel),
        "tokenizer": parts.qwen_tokenizer(),
        "vae": _vae(d.AutoencoderKLFlux2),
        "scheduler": FLOW(),
    }


def krea2():
    both = {"num_attention_heads": 2, "num_key_value_heads": 1, "intermediate_size": 37}
    text = {f"text_{name}": value for name, value in both.items()} | {"text_hidden_dim": WIDTH}
    sizes = {"in_channels": 16, "attention_head_dim": 16, "timestep_embed_dim": 16, "axes_dims_rope": _ROPE}
    return {
        "text_encoder": parts.qwen3_vl(36, t.Qwen3VLModel),
        "tokenizer": parts.qwen_tokenizer(),
        "transformer": d.Krea2Transformer2DModel(num_layers=LAYERS, **both, **text, **sizes),
        "vae": zoo.causal_vae(d.AutoencoderKLQwenImage),
        "scheduler": FLOW(use_dynamic_shifting=True),
    }


EDIT = PICTURE | {"image": parts.photo()}
INPAINT = EDIT | {"mask_image": parts.mask(), "output_type": "pil"}  # Qwen-Image inpaints to no other type.
_TEXT = {"text2image": PICTURE}
_REDRAW = _TEXT | {"image2image": EDIT}
_SD3 = {
    name: each | {"negative_prompt": ""} for name, each in _REDRAW.items()
}  # Or diffusers would not guide.
_REPAINT = _REDRAW | {"inpainting": INPAINT}
_REFER = _TEXT | {"image_conditioned": PICTURE | {"image": parts.photo(size=(64, 64))}}
_SDXL = {name: arguments | {"num_inference_steps": 7} for name, arguments in _REPAINT.items()}
_UNSIZED = {name: value for name, value in EDIT.items() if name not in ("width", "height")}


def _each(workflows, prefix="", **added):
    return {prefix + name: arguments | added for name, arguments in workflows.items()}


def _controlled(workflows, prefix="controlnet_", **added):
    return _each(workflows, prefix, control_image=parts.photo(1), **added)


_IP_ADAPTER = {
    f"ip_adapter_{control}{name}": "An IP-Adapter's weights are no component, so no index can name them."
    for control in ("", "controlnet_", "controlnet_union_")
    for name in _REPAINT
}
_ROWS = {
    "flux": Family("Flux", "FluxModularPipeline", flux, _REDRAW, everyday=True),
    "flux-kontext": Family(
        "Flux Kontext",
        "FluxKontextModularPipeline",
        flux,
        _TEXT | {"image_conditioned": EDIT | {"max_area": 32 * 32, "_auto_resize": False}},
    ),
    "flux2": Family("Flux 2", "Flux2ModularPipeline", flux2, _REFER),
    "flux2-klein": Family("Flux 2 klein", "Flux2KleinModularPipeline", flux2_klein, _REFER),
    "flux2-klein-base": Family("Flux 2 klein base", "Flux2KleinBaseModularPipeline", flux2_klein, _REFER),
    "flux3": Family("Flux 3", "Flux3ModularPipeline", flux3, _REFER, everyday=True),
    "flux3-distilled": Family("Flux 3, distilled", "Flux3DistilledModularPipeline", flux3_distilled, _REFER),
    "anima": Family("Anima", "AnimaModularPipeline", anima, _TEXT | {"img2img": EDIT}, everyday=True),
    "sdxl": Family("Stable Diffusion XL", "StableDiffusionXLModularPipeline", sdxl, _SDXL, _IP_ADAPTER),
    "sdxl-controlnet": Family(
        "Stable Diffusion XL with a ControlNet",
        "StableDiffusionXLModularPipeline",
        sdxl_controlnet,
        _controlled(_SDXL),
    ),
    "sdxl-controlnet-union": Family(
        "Stable Diffusion XL with a union ControlNet",
        "StableDiffusionXLModularPipeline",
        sdxl_controlnet_union,
        _controlled(_SDXL, "controlnet_union_", control_mode=1),
    ),
    "sd3": Family("Stable Diffusion 3", "StableDiffusion3ModularPipeline", sd3, _SD3),
    "qwen-image": Family("Qwen-Image", "QwenImageModularPipeline", qwen_image, _REPAINT, everyday=True),
    "qwen-image-controlnet": Family(
        "Qwen-Image with a ControlNet",
        "QwenImageModularPipeline",
        qwen_image_controlnet,
        _controlled(_REPAINT),
    ),
    "qwen-image-edit": Family(
        "Qwen-Image-Edit",
        "QwenImageEditModularPipeline",
        qwen_image_edit,
        {
            "image_conditioned": EDIT,
            # It repaints at the size to which it scales its image.
            "image_conditioned_inpainting": INPAINT
            | {"width": 1024, "height": 1024, "num_inference_steps": 2},
        },
    ),
    "qwen-image-edit-plus": Family(
        "Qwen-Image-Edit 2509", "QwenImageEditPlusModularPipeline", qwen_image_edit, {"edit": EDIT}
    ),
    "qwen-image-layered": Family(
        "Qwen-Image-Layered",
        "QwenImageLayeredModularPipeline",
        qwen_image_layered,
        {"layers": _UNSIZED | {"image": parts.photo().convert("RGBA"), "layers": 2}},
    ),
    "qwen-image21": Family(
        "Qwen-Image 2.1", "QwenImage21ModularPipeline", qwen_image21, _each(_REFER, output_resolution=64)
    ),
    "qwen-image21-turbo": Family(
        "Qwen-Image 2.1 Turbo",
        "QwenImage21TurboModularPipeline",
        qwen_image21_turbo,
        _each(_REFER, output_resolution=64),
    ),
    "z-image": Family("Z-Image", "ZImageModularPipeline", z_image, _REDRAW),
    "ernie-image": Family("ERNIE-Image", "ErnieImageModularPipeline", ernie_image, _TEXT),
    "ideogram4": Family(
        "Ideogram 4",
        "Ideogram4ModularPipeline",
        ideogram4,
        _each(_TEXT, guidance_schedule=[7.0, 7.0, 3.0], max_sequence_length=64),
    ),
    "krea2": Family("Krea 2", "Krea2ModularPipeline", krea2, _TEXT),
    "krea2-turbo": Family("Krea 2 Turbo", "Krea2TurboModularPipeline", krea2, _TEXT),
}
FAMILIES = {f"modular-{name}": family for name, family in _ROWS.items()}
