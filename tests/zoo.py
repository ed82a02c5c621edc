"""Tiny pipelines of real diffusers classes with random weights, built offline.

Each stack has more blocks than the ring has slots, and each pipeline runs with its own default arguments.
"""

import string
from dataclasses import dataclass, field

import diffusers as d
import torch
import transformers as t
from tokenizers import pre_tokenizers

WIDTH, LAYERS = 32, 4
FLOW = d.FlowMatchEulerDiscreteScheduler
PROMPT = "a small boat on a wide river"


def clip_tokenizer():
    letters = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    vocab = {token: n for n, token in enumerate(["<|startoftext|>", "<|endoftext|>", *letters])}
    return t.CLIPTokenizer(vocab=vocab, merges=[], model_max_length=77)


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_lowercase]
    return t.T5Tokenizer(vocab=[(piece, 0.0) for piece in pieces], extra_ids=0, model_max_length=512)


def byte_tokenizer():
    tokens = [*sorted(pre_tokenizers.ByteLevel.alphabet()), "<|endoftext|>"]
    tokenizer = t.Qwen2Tokenizer(vocab={token: n for n, token in enumerate(tokens)}, merges=[])
    tokenizer.chat_template = (
        "{% set c = messages[-1].content %}{{ c if c is string else c[0].text }}"  # The user's words alone.
    )
    return tokenizer


def clip(kind=t.CLIPTextModel):
    sizes = {"hidden_size": WIDTH, "intermediate_size": 37, "projection_dim": WIDTH, "num_attention_heads": 2}
    tokens = {"vocab_size": 64, "bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    return kind(t.CLIPTextConfig(num_hidden_layers=LAYERS, **sizes, **tokens))


def t5(kind=t.T5EncoderModel):
    return kind(
        kind.config_class(vocab_size=64, d_model=WIDTH, d_kv=16, d_ff=37, num_layers=LAYERS, num_heads=2)
    )


def decoder_sizes(layers=LAYERS):
    sizes = {
        "hidden_size": WIDTH,
        "intermediate_size": 37,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
    }
    return sizes | {"vocab_size": 300, "num_hidden_layers": layers, "head_dim": 16}


def vae(kind=d.AutoencoderKL, stages=2, **options):
    blocks = {
        "down_block_types": ("DownEncoderBlock2D",) * stages,
        "up_block_types": ("UpDecoderBlock2D",) * stages,
    }
    return kind(block_out_channels=(8,) * stages, latent_channels=4, norm_num_groups=2, **blocks, **options)


def causal_vae(kind):
    return kind(
        base_dim=12,
        z_dim=4,
        dim_mult=[1] * 4,
        num_res_blocks=1,
        latents_mean=[0.0] * 4,
        latents_std=[1.0] * 4,
    )


def heads(count=2, size=16):
    return {"num_attention_heads": count, "attention_head_dim": size}


def flux(encoder=None, tokenizer=None):
    encoder = encoder or t5()
    transformer = d.FluxTransformer2DModel(
        in_channels=16,
        num_layers=2,
        num_single_layers=4,
        joint_attention_dim=encoder.config.d_model,
        pooled_projection_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
        guidance_embeds=True,
        **heads(),
    )
    parts = vae(shift_factor=0.1), clip(), clip_tokenizer(), encoder, tokenizer or t5_tokenizer(), transformer
    return d.FluxPipeline(FLOW(), *parts)


def flux2_transformer(**options):
    sizes = {"in_channels": 16, "joint_attention_dim": 3 * WIDTH, "axes_dims_rope": (4, 4, 4, 4)}
    return d.Flux2Transformer2DModel(num_layers=2, num_single_layers=3, **sizes, **heads(), **options)


def flux2():
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = t.Mistral3Config(
        text_config={"model_type": "mistral"} | decoder_sizes(30),
        vision_config={"model_type": "pixtral"} | vision,
    )
    encoder = t.Mistral3ForConditionalGeneration(config)
    scheduler = FLOW(use_dynamic_shifting=True)
    return d.Flux2Pipeline(
        scheduler, vae(d.AutoencoderKLFlux2), encoder, byte_tokenizer(), flux2_transformer()
    )


def sd3():
    transformer = d.SD3Transformer2DModel(
        sample_size=16,
        in_channels=4,
        out_channels=4,
        num_layers=5,
        joint_attention_dim=2 * WIDTH,
        caption_projection_dim=WIDTH,
        pooled_projection_dim=2 * WIDTH,
        pos_embed_max_size=32,
        dual_attention_layers=(0,),
        **heads(),
    )
    config = t.T5Config(vocab_size=64, d_model=2 * WIDTH, d_kv=16, d_ff=37, num_layers=LAYERS, num_heads=2)
    clips = [part for _ in range(2) for part in (clip(t.CLIPTextModelWithProjection), clip_tokenizer())]
    parts = vae(shift_factor=0.1), *clips, t.T5EncoderModel(config), t5_tokenizer()
    return d.StableDiffusion3Pipeline(transformer, FLOW(), *parts)


def pixart_sigma():
    transformer = d.PixArtTransformer2DModel(
        sample_size=32,
        num_layers=LAYERS,
        cross_attention_dim=WIDTH,
        caption_channels=WIDTH,
        use_additional_conditions=False,
        **heads(),
    )
    return d.PixArtSigmaPipeline(
        t5_tokenizer(), t5(), vae(stages=4), transformer, d.DPMSolverMultistepScheduler()
    )


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 10_000.0}
    text = decoder_sizes() | {"rope_parameters": rope, "bos_token_id": 256, "eos_token_id": 256}
    vision = {
        "depth": 2,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_heads": 2,
        "out_hidden_size": WIDTH,
    }
    encoder = t.Qwen2_5_VLForConditionalGeneration(t.Qwen2_5_VLConfig(text_config=text, vision_config=vision))
    transformer = d.QwenImageTransformer2DModel(
        in_channels=16,
        out_channels=4,
        num_layers=LAYERS,
        joint_attention_dim=WIDTH,
        axes_dims_rope=(4, 6, 6),
        **heads(),
    )
    return d.QwenImagePipeline(
        FLOW(), causal_vae(d.AutoencoderKLQwenImage), encoder, byte_tokenizer(), transformer
    )


def z_image():
    transformer = d.ZImageTransformer2DModel(
        in_channels=4,
        dim=WIDTH,
        n_layers=LAYERS,
        n_heads=2,
        n_kv_heads=2,
        cap_feat_dim=WIDTH,
        axes_dims=[4, 6, 6],
    )
    encoder = t.Qwen3Model(t.Qwen3Config(**decoder_sizes()))
    return d.ZImagePipeline(FLOW(), vae(shift_factor=0.1), encoder, byte_tokenizer(), transformer)


def wan_transformer(in_channels=4, **options):
    sizes = {"out_channels": 4, "text_dim": WIDTH, "freq_dim": 16, "ffn_dim": 37, "rope_max_seq_len": 64}
    return d.WanTransformer3DModel(in_channels=in_channels, num_layers=LAYERS, **sizes, **heads(), **options)


def wan_parts():
    scheduler = d.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    return t5_tokenizer(), t5(t.UMT5EncoderModel), causal_vae(d.AutoencoderKLWan), scheduler


def wan21():
    return d.WanPipeline(*wan_parts(), wan_transformer())


def wan22():
    return d.WanPipeline(*wan_parts(), wan_transformer(), wan_transformer(), boundary_ratio=0.875)


def wan_image_to_video():
    sizes = {"hidden_size": WIDTH, "intermediate_size": 37, "num_attention_heads": 2, "num_hidden_layers": 3}
    encoder = t.CLIPVisionModel(t.CLIPVisionConfig(image_size=32, patch_size=16, **sizes))
    processor = t.CLIPImageProcessor(size={"shortest_edge": 32}, crop_size={"height": 32, "width": 32})
    transformer = wan_transformer(in_channels=12, image_dim=WIDTH, added_kv_proj_dim=WIDTH)
    return d.WanImageToVideoPipeline(*wan_parts(), processor, encoder, transformer)


def cogvideox():
    sizes = {"in_channels": 4, "out_channels": 4, "time_embed_dim": 8, "text_embed_dim": WIDTH}
    shape = {"sample_width": 4, "sample_height": 4, "sample_frames": 9}
    transformer = d.CogVideoXTransformer3DModel(num_layers=LAYERS, **sizes, **shape, **heads())
    autoencoder = d.AutoencoderKLCogVideoX(
        block_out_channels=(8,) * 4, latent_channels=4, layers_per_block=1, norm_num_groups=2
    )
    return d.CogVideoXPipeline(t5_tokenizer(), t5(), autoencoder, transformer, d.CogVideoXDDIMScheduler())


def ltx_video():
    transformer = d.LTXVideoTransformer3DModel(
        in_channels=8,
        out_channels=8,
        cross_attention_dim=WIDTH,
        caption_channels=WIDTH,
        num_layers=LAYERS,
        **heads(),
    )
    both = {
        "block_out_channels": (8,) * 4,
        "layers_per_block": (1,) * 5,
        "spatio_temporal_scaling": (True, True, False, False),
    }
    decoder = {f"decoder_{name}": value for name, value in both.items()}
    autoencoder = d.AutoencoderKLLTXVideo(latent_channels=8, patch_size=1, **both, **decoder)
    return d.LTXPipeline(FLOW(), autoencoder, t5(), t5_tokenizer(), transformer)


def hunyuan_video():
    transformer = d.HunyuanVideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=2,
        num_single_layers=2,
        text_embed_dim=WIDTH,
        pooled_projection_dim=WIDTH,
        rope_axes_dim=(4, 6, 6),
        **heads(),
    )
    autoencoder = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(8,) * 4, layers_per_block=1, norm_num_groups=2
    )
    llama = t.LlamaModel(t.LlamaConfig(**decoder_sizes(5)))
    parts = transformer, autoencoder, FLOW(shift=7.0), clip(), clip_tokenizer()
    return d.HunyuanVideoPipeline(llama, byte_tokenizer(), *parts)


def dit():
    transformer = d.DiTTransformer2DModel(sample_size=16, num_layers=LAYERS, out_channels=8, **heads())
    pipeline = d.DiTPipeline(transformer, vae(), d.DDIMScheduler())
    pipeline.register_to_config(id2label={0: "tench", 1: "goldfish, Carassius auratus"})
    return pipeline


def sdxl():
    unet = d.UNet2DConditionModel(
        sample_size=16,
        block_out_channels=(8, 16),
        layers_per_block=1,
        norm_num_groups=2,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
        attention_head_dim=(2, 2),
        transformer_layers_per_block=(1, 2),
        use_linear_projection=True,
        cross_attention_dim=2 * WIDTH,
        addition_embed_type="text_time",
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=WIDTH + 48,
    )
    encoders = clip(), clip(t.CLIPTextModelWithProjection), clip_tokenizer(), clip_tokenizer()
    return d.StableDiffusionXLPipeline(vae(), *encoders, unet, d.EulerDiscreteScheduler())


def flux_kontext():
    return d.FluxKontextPipeline(**flux().components)


def latte():
    transformer = d.LatteTransformer3DModel(
        sample_size=16,
        patch_size=2,
        in_channels=4,
        out_channels=8,
        num_layers=3,
        caption_channels=WIDTH,
        cross_attention_dim=WIDTH,
        num_embeds_ada_norm=1000,
        norm_type="ada_norm_single",
        **heads(),
    )
    return d.LattePipeline(t5_tokenizer(), t5(), vae(), transformer, d.DDIMScheduler())


@dataclass(frozen=True)
class Family:
    title: str
    build: object
    arguments: dict = field(default_factory=lambda: PICTURE)


PICTURE = {"prompt": PROMPT, "width": 32, "height": 32, "num_inference_steps": 3}
VIDEO = PICTURE | {"num_frames": 9}
FAMILIES = {
    "flux": Family("Flux", flux),
    "flux-kontext": Family("Flux Kontext", flux_kontext, PICTURE | {"max_area": 32 * 32}),
    "flux2": Family("Flux 2", flux2),
    "sd3": Family("Stable Diffusion 3", sd3),
    "pixart-sigma": Family("PixArt-Sigma", pixart_sigma),
    "qwen-image": Family("Qwen-Image", qwen_image),
    "z-image": Family("Z-Image", z_image),
    "wan21": Family("Wan 2.1", wan21, VIDEO),
    "wan22": Family("Wan 2.2", wan22, VIDEO),
    "wan-i2v": Family("Wan 2.1 image-to-video", wan_image_to_video, VIDEO),
    "cogvideox": Family("CogVideoX", cogvideox, VIDEO),
    "ltx-video": Family("LTX-Video", ltx_video, VIDEO),
    "hunyuan-video": Family("HunyuanVideo", hunyuan_video, VIDEO),
    "latte": Family("Latte", latte, PICTURE | {"video_length": 16}),
    "dit": Family("DiT", dit, {"class_labels": [1], "num_inference_steps": 3}),
    "sdxl": Family("Stable Diffusion XL", sdxl),
}


def models_of(pipeline):
    return {name: part for name, part in pipeline.components.items() if isinstance(part, torch.nn.Module)}


def make(build, keep=()):
    """Weights are drawn afresh, since the classes start some gates at zero, which would hide their blocks."""
    torch.manual_seed(0)
    pipeline = build()
    for name, model in models_of(pipeline).items():
        for key, weight in model.eval().requires_grad_(False).named_parameters() if name not in keep else ():
            if weight.squeeze().ndim > 1:
                weight.normal_(0, weight[0].numel() ** -0.5)
            else:
                weight.normal_(1 if key.endswith(("weight", "weight_g", "gamma")) else 0, 0.1)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline
