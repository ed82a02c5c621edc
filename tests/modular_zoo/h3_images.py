"""The modular image families that are made from MiniMax-H3."""

import diffusers as d
import torch
import transformers as t

from tests.modular_zoo import parts
from tests.modular_zoo.family import Family
from tests.zoo import LAYERS, PROMPT, WIDTH, heads

_AREA = 32 * 32
_SIGMAS = [1.0, 0.75, 0.0]
_DIT_SIZES = heads() | {"hidden_size": WIDTH, "ffn_dim": 37, "text_dim": WIDTH, "in_channels": 4}
_DIT_SIZES |= {"num_layers": LAYERS, "freq_dim": 8, "rope_freq_dim": 2}
_DIT_SIZES |= {"time_embed_hidden_dim": WIDTH, "time_embed_dim": 16}


def _vae(kind):
    return kind(
        latent_channels=4,
        block_out_channels=(4,) * 4,
        layers_per_block=1,
        spatial_downsample_factors=(2,) * 4,
        temporal_downsample_factors=(1, 2, 2, 1),
        norm_num_groups=2,
        decoder_num_layers=2,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=24,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )


def _encoder(layers):
    return {
        "text_encoder": parts.qwen3_vl(layers),
        "tokenizer": parts.qwen_tokenizer(),
        "processor": parts.qwen3_vl_processor(),
    }


def minimax_h3_image():
    """The pipeline reads hidden state 50, so its encoder needs 51 layers."""
    edges = {f"{kind}_{end}_short_edge": 32 for kind in ("reference", "vision") for end in ("min", "max")}
    return _encoder(51) | {
        "transformer": d.MiniMaxH3ImageTransformer2DModel(num_pdd_heads=len(_SIGMAS) - 1, **_DIT_SIZES),
        "vae": _vae(d.AutoencoderKLMiniMaxH3Image),
        "scheduler": d.MiniMaxH3Scheduler(),
        "sample_sigmas": _SIGMAS,
        **edges,
    }


def _upsampler():
    """A language model that always gives one answer, since the pipeline refuses an answer of the wrong form.

    Each token of the answer has a channel of its own, which is far larger than what the layers add.
    """
    processor = parts.qwen3_vl_processor()
    answer = ["</think>", "Edit <Picture 1>. Keep the boat on the river."]
    processor.tokenizer.add_tokens(answer)
    chain = processor.tokenizer("".join(["\n", *answer, "<|im_end|>"]), add_special_tokens=False).input_ids
    vision = parts.qwen_vision_sizes() | {"num_position_embeddings": 16}
    config = t.Qwen3_5Config(
        text_config=parts.qwen35_text_sizes(), vision_config=vision, **parts.VISION_TOKEN_IDS
    )
    model = t.Qwen3_5ForConditionalGeneration(config)
    with torch.no_grad():
        for channel, token in enumerate(chain[:-1]):
            model.get_input_embeddings().weight[token, channel] = 10
            model.lm_head.weight[chain[channel + 1], channel] = 10
    return {"prompt_upsampler": model, "prompt_upsampler_processor": processor}


def p_h3_image():
    connector = d.PH3ImageTextConnector((1, 3), text_hidden_size=WIDTH, out_channels=WIDTH)
    areas = ("reference_min_pixels", "reference_max_pixels", "canvas_min_pixels", "vision_pixels")
    return _encoder(LAYERS) | {
        "text_connector": connector,
        "transformer": d.MiniMaxH3Transformer3DModel(audio_in_channels=4, **_DIT_SIZES),
        "vae": _vae(d.AutoencoderKLPH3Image),
        "scheduler": d.MiniMaxH3Scheduler(),
        "audio_scheduler": d.MiniMaxH3Scheduler(shift=3.0),
        "sample_sigmas": _SIGMAS,
        **dict.fromkeys(areas, _AREA),
        **_upsampler(),
    }


def _workflows(**arguments):
    text = {"prompt": PROMPT, "width": 32, "height": 32} | arguments
    return {"text2image": text, "image_conditioned": text | {"image": [parts.photo(), parts.photo(1)]}}


FAMILIES = {
    "modular-minimax-h3-image": Family(
        "MiniMax-H3-Image",
        "MiniMaxH3ImageModularPipeline",
        minimax_h3_image,
        _workflows(min_generation_area=_AREA),
    ),
    "modular-p-h3-image": Family(
        "P-H3-Image",
        "PH3ImageModularPipeline",
        p_h3_image,
        _workflows(),
        keep=("prompt_upsampler",),
        everyday=True,
    ),
}
