"""A tiny model of each class that has a context-parallel plan, and the calls that pipelines make of it."""

from collections.abc import Callable
from typing import NamedTuple

import diffusers as d
import torch
from torch import randn

BATCH, WIDTH = 2, 8
ROPE = (4, 6, 6)


class Shape(NamedTuple):
    """The numbers of tokens and heads. In a video, each row of tokens is a frame."""

    columns: int
    text: int
    heads: int
    rows: int = 2

    @property
    def tokens(self):
        return self.rows * self.columns


class Case(NamedTuple):
    build: Callable[[dict], torch.nn.Module]  # It gets the settings that every class has.
    inputs: Callable[[Shape], dict]
    watched: str  # A layer of the last block, which gets the image's tokens.
    is_split: bool = True


def built(case, shape):
    """Weights are drawn afresh, since the classes start some gates at zero."""
    torch.manual_seed(0)
    model = case.build({"num_attention_heads": shape.heads, "attention_head_dim": 16, "num_layers": 2})
    for key, weight in model.eval().requires_grad_(False).named_parameters():
        if weight.squeeze().ndim > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)
        else:
            weight.normal_(1 if key.endswith("weight") else 0, 0.1)
    return model, case.inputs(shape) | {"return_dict": False}


def having(inputs, more):
    return lambda shape: inputs(shape) | more(shape)


def prompt(shape):
    return {"encoder_hidden_states": randn(BATCH, shape.text, WIDTH), "timestep": torch.rand(BATCH)}


def tokens(shape):
    return prompt(shape) | {"hidden_states": randn(BATCH, shape.tokens, 4)}


def video(shape):
    return prompt(shape) | {"hidden_states": randn(BATCH, 4, shape.rows, 2, 2 * shape.columns)}


def mask(shape):
    """The first prompt is padded at its end, and the second has holes."""
    return torch.stack([torch.arange(shape.text) <= shape.text // 2, torch.arange(shape.text) % 3 != 1])


def timestep_of_each_token(shape):
    return {"timestep": 1000 * torch.rand(BATCH, shape.tokens)}


def residuals(shape):
    return [randn(BATCH, shape.tokens, 16 * shape.heads) for _ in range(2)]


def flux(common):
    sizes = {"in_channels": 4, "joint_attention_dim": WIDTH, "pooled_projection_dim": WIDTH}
    return d.FluxTransformer2DModel(num_single_layers=2, axes_dims_rope=ROPE, **sizes, **common)


def flux_inputs(shape):
    ids = {"img_ids": 9 * torch.rand(shape.tokens, 3), "txt_ids": 9 * torch.rand(shape.text, 3)}
    return tokens(shape) | ids | {"pooled_projections": randn(BATCH, WIDTH)}


def flux_with_ip_adapter(common):
    model, width = flux(common), 16 * common["num_attention_heads"]
    for block in model.transformer_blocks:
        kind = d.models.transformers.transformer_flux.FluxIPAdapterAttnProcessor
        block.attn.set_processor(kind(width, WIDTH))
    return model


def flux_with_a_hook(common):
    model = flux(common)
    registry = d.hooks.HookRegistry.check_if_exists_or_initialize(model.transformer_blocks[0].attn.to_q)
    registry.register_hook(Reversed(), "guider")
    return model


class Reversed(d.hooks.ModelHook):
    """Like the hook of smoothed energy guidance, it mixes a query's tokens."""

    def post_forward(self, module, output):
        return output.flip(1)


def flux2(common):
    sizes = {"in_channels": 4, "joint_attention_dim": WIDTH, "timestep_guidance_channels": 8}
    return d.Flux2Transformer2DModel(num_single_layers=2, axes_dims_rope=(4,) * 4, **sizes, **common)


def flux2_inputs(shape):
    ids = {"img_ids": 9 * torch.rand(BATCH, shape.tokens, 4), "txt_ids": 9 * torch.rand(BATCH, shape.text, 4)}
    return tokens(shape) | ids | {"guidance": torch.rand(BATCH)}


def flux2_with_kv_cache(common):
    module, model = d.models.transformers.transformer_flux2, flux2(common)
    for block in model.transformer_blocks:
        block.attn.set_processor(module.Flux2KVAttnProcessor())
    for block in model.single_transformer_blocks:
        block.attn.set_processor(module.Flux2KVParallelSelfAttnProcessor())
    return model


def qwen(common, **options):
    sizes = {"in_channels": 4, "out_channels": 1, "joint_attention_dim": WIDTH, "axes_dims_rope": ROPE}
    return d.QwenImageTransformer2DModel(**sizes, **common, **options)


def qwen_inputs(shape):
    return tokens(shape) | {"img_shapes": [[(1, 1, shape.columns)] * shape.rows] * BATCH}


def wan(common, kind=d.WanTransformer3DModel, **options):
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": WIDTH, "freq_dim": 8, "ffn_dim": 8}
    return kind(**sizes, **common, **options)


def wan_with_an_image(shape):
    """The model takes all but the last 512 tokens of its context for the image's."""
    return {
        "encoder_hidden_states": randn(BATCH, 512, WIDTH),
        "encoder_hidden_states_image": randn(BATCH, 5, 6),
    }


def image_options(common):
    return {"image_dim": 6, "added_kv_proj_dim": 16 * common["num_attention_heads"]}


def helios_history(shape):
    return {
        "indices_hidden_states": torch.arange(1, 1 + shape.rows).expand(BATCH, -1),
        "indices_latents_history_short": torch.zeros(BATCH, 1),
        "latents_history_short": randn(BATCH, 4, 1, 2, 2 * shape.columns),
    }


def pan2(common):
    sizes = {"in_channels": 4, "out_channels": 4, "text_embed_dim": WIDTH, "rope_axes_dim": ROPE}
    return d.PAN2Transformer3DModel(num_refiner_layers=1, **sizes, **common)


def ltx(common, kind=d.LTXVideoTransformer3DModel, **options):
    width = 16 * common["num_attention_heads"]
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": width, "caption_channels": WIDTH}
    return kind(**sizes, **common, **options)


def ltx_inputs(shape):
    size = {"num_frames": shape.rows, "height": 1, "width": shape.columns}
    return tokens(shape) | size | {"encoder_attention_mask": mask(shape)}


def ltx2(common, **options):
    heads = common["num_attention_heads"]
    sound = {"in_channels": 4, "out_channels": 4, "num_attention_heads": heads, "attention_head_dim": 8}
    sound = {f"audio_{name}": value for name, value in (sound | {"cross_attention_dim": 8 * heads}).items()}
    return ltx(common, d.LTX2VideoTransformer3DModel, **sound, **options)


def ltx2_inputs(shape):
    return ltx_inputs(shape) | {
        "audio_hidden_states": randn(BATCH, 3, 4),
        "audio_encoder_hidden_states": randn(BATCH, shape.text, WIDTH),
        "audio_encoder_attention_mask": mask(shape),
        "audio_timestep": torch.rand(BATCH),
        "audio_num_frames": 3,
        "sigma": torch.rand(BATCH),
    }


def newest_ltx2(common):
    options = "gated_attn", "cross_attn_mod", "audio_cross_attn_mod", "perturbed_attn"
    return ltx2(
        common, rope_type="split", use_keyframes_abs_pos_embedding=True, **dict.fromkeys(options, True)
    )


def ltx2_conditions(shape):
    return timestep_of_each_token(shape) | {
        "video_keyframes_mask": torch.rand(BATCH, shape.tokens, 1).round(),
        "spatio_temporal_guidance_blocks": [0],
        "perturbation_mask": torch.tensor([0.0, 1.0]),
    }


def minimax(common, kind=d.MiniMaxH3Transformer3DModel, **options):
    sizes = dict.fromkeys(
        ("ffn_dim", "text_dim", "freq_dim", "time_embed_hidden_dim", "time_embed_dim"), WIDTH
    )
    sizes |= {"hidden_size": 24, "in_channels": 1, "num_refiner_layers": 1, "rope_freq_dim": 2}
    return kind(**sizes, **common, **options)


def packed(shape, **lengths):
    """MiniMax's models get one sequence, and the places of each modality in it."""
    count = sum(lengths.values())
    places = torch.randperm(count).split(list(lengths.values()))
    return tokens(shape) | {
        "timestep_indices": torch.randint(2, (count,)),
        "token_tags": torch.randint(3, (count,)),
        "position_ids": 9 * torch.rand(count, 3),
        **{f"{name}_indices": own for name, own in zip(lengths, places, strict=True)},
    }


_FLUX, _QWEN = "transformer_blocks.1.ff", "transformer_blocks.1.img_mlp"
_WAN, _LTX = "blocks.1.ffn.net.0", "transformer_blocks.1.ff"
CASES = {
    "flux": Case(flux, flux_inputs, _FLUX),
    "flux with a controlnet": Case(
        flux,
        having(
            flux_inputs,
            lambda s: {
                "controlnet_block_samples": residuals(s),
                "controlnet_single_block_samples": residuals(s),
            },
        ),
        _FLUX,
    ),
    "flux with an ip-adapter": Case(
        flux_with_ip_adapter,
        having(
            flux_inputs, lambda _: {"joint_attention_kwargs": {"ip_hidden_states": [randn(BATCH, 3, WIDTH)]}}
        ),
        _FLUX,
    ),
    "flux with a guider's hook": Case(flux_with_a_hook, flux_inputs, _FLUX, is_split=False),
    "flux2": Case(flux2, flux2_inputs, _FLUX),
    "flux2 klein kv with no reference": Case(flux2_with_kv_cache, flux2_inputs, _FLUX),
    "flux2 klein kv": Case(
        flux2_with_kv_cache,
        having(flux2_inputs, lambda _: {"kv_cache_mode": "extract", "num_ref_tokens": 1}),
        _FLUX,
        is_split=False,
    ),
    "qwen-image": Case(qwen, qwen_inputs, _QWEN),
    "qwen-image edit with a mask and a controlnet": Case(
        lambda common: qwen(common, zero_cond_t=True),
        having(
            qwen_inputs,
            lambda s: {"encoder_hidden_states_mask": mask(s), "controlnet_block_samples": residuals(s)},
        ),
        _QWEN,
    ),
    "wan": Case(wan, video, _WAN),
    "wan image-to-video": Case(lambda c: wan(c, **image_options(c)), having(video, wan_with_an_image), _WAN),
    "wan ti2v": Case(wan, having(video, timestep_of_each_token), _WAN),
    "chronoedit": Case(
        lambda common: wan(common, d.ChronoEditTransformer3DModel),
        having(video, timestep_of_each_token),
        _WAN,
    ),
    "helios": Case(
        lambda common: wan(common, d.HeliosTransformer3DModel, rope_dim=ROPE),
        having(video, helios_history),
        "blocks.1.attn2.to_q",
    ),
    "pan2": Case(pan2, video, _FLUX),
    "ltx": Case(ltx, ltx_inputs, _LTX),
    "ltx with one timestep in a column": Case(
        ltx, having(ltx_inputs, lambda _: {"timestep": torch.rand(BATCH, 1)}), _LTX
    ),
    "ltx image-to-video": Case(ltx, having(ltx_inputs, timestep_of_each_token), _LTX),
    "ltx2": Case(ltx2, ltx2_inputs, _LTX),
    "ltx2 with conditions": Case(newest_ltx2, having(ltx2_inputs, ltx2_conditions), _LTX),
    "ltx2 with a mask between tokens": Case(
        ltx2,
        having(
            ltx2_inputs,
            lambda s: {"video_self_attention_mask": torch.rand(BATCH, s.tokens, s.tokens).round()},
        ),
        _LTX,
        is_split=False,
    ),
    "minimax-h3": Case(
        lambda common: minimax(common, audio_in_channels=4),
        lambda s: (
            packed(s, text=s.text, video=s.tokens, audio=4) | {"audio_hidden_states": randn(BATCH, 4, 4)}
        ),
        _FLUX,
    ),
    "minimax-h3 image": Case(
        lambda common: minimax(common, d.MiniMaxH3ImageTransformer2DModel),
        lambda s: packed(s, text=s.text, image=s.tokens) | {"pdd_step_index": 1},
        _FLUX,
    ),
}
