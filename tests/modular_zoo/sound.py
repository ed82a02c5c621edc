"""Tiny modular pipelines that make video with sound, or that make video from sound."""

import diffusers as d
import torch
import transformers as t
from diffusers.modular_pipelines import minimax_h3 as h3
from diffusers.modular_pipelines import pika_h3_flex as pika
from diffusers.pipelines.ltx2 import LTX2DurationHead, LTX2TextConnectors, LTX2Vocoder, LTX2VocoderWithBWE
from diffusers.pipelines.ltx2.pipeline_ltx2_condition import LTX2VideoCondition
from diffusers.pipelines.ltx2.pipeline_ltx2_ic_lora import LTX2ReferenceCondition

from tests.modular_zoo import parts
from tests.modular_zoo.family import Family
from tests.sound_files import audio_file, sine
from tests.zoo import FLOW, LAYERS, PROMPT, WIDTH, byte_tokenizer, clip, clip_tokenizer, decoder_sizes, heads

H3_RATE, SPEECH_RATE = 4000, 16_000  # Samples a second.
# It makes 60 samples of each row of a spectrogram, which has 100 rows a second.
_VOCODER = {
    "in_channels": 32,
    "hidden_channels": 16,
    "upsample_kernel_sizes": [20, 12],
    "upsample_factors": [10, 6],
    "resnet_kernel_sizes": [3],
    "resnet_dilations": [[1]],
}


def _h3_transformer():
    return d.MiniMaxH3Transformer3DModel(
        hidden_size=WIDTH,
        num_layers=LAYERS,
        num_refiner_layers=1,
        ffn_dim=WIDTH,
        in_channels=4,
        audio_in_channels=4,
        text_dim=WIDTH,
        freq_dim=8,
        time_embed_hidden_dim=WIDTH,
        time_embed_dim=16,
        rope_freq_dim=2,
        **heads(),
    )


def _h3_parts():
    statistics = {"latent_channels": 4, "latents_mean": [0.0] * 4, "latents_std": [1.0] * 4}
    vae = d.AutoencoderKLMiniMaxH3(
        block_out_channels=(4,) * 4,
        layers_per_block=1,
        spatial_downsample_factors=(2,) * 4,
        temporal_downsample_factors=(1, 2, 2, 1),
        norm_num_groups=2,
        decoder_num_layers=2,
        decoder_num_attention_heads=2,
        decoder_attention_head_dim=8,
        **statistics,
    )
    # The pipeline counts on 40 latents a second.
    audio_vae = d.AutoencoderKLMiniMaxH3Audio(
        encoder_dim=2,
        encoder_rates=(10, 10),
        latent_dim=16,
        num_attention_heads=2,
        decoder_dim=8,
        decoder_rates=(10, 10),
        decoder_kernel_sizes=(20, 20),
        resblock_kernel_sizes=(3,),
        resblock_dilation_sizes=((1,),),
        sampling_rate=H3_RATE,
        **statistics,
    )
    return {
        "text_encoder": parts.qwen3_vl(51),  # The pipeline reads hidden state 50.
        "tokenizer": parts.qwen_tokenizer(),
        "processor": parts.qwen3_vl_processor(),
        "vae": vae,
        "audio_vae": audio_vae,
        "transformer": _h3_transformer(),
        "transformer_ref": _h3_transformer(),
        "scheduler": d.MiniMaxH3Scheduler(),
        "audio_scheduler": d.MiniMaxH3Scheduler(shift=3.0),
        "canvas_short_edge": 32,
        "canvas_max_pixels": 32 * 64,
    }


def minimax_h3():
    return _h3_parts() | {"reference_image_short_edge": 32}


def pika_h3_flex():
    schedulers = {
        name: d.MiniMaxH3Scheduler(shift=shift, stochastic_sampling=True)
        for name, shift in (("scheduler", 12.0), ("audio_scheduler", 3.0))
    }
    return _h3_parts() | schedulers | {"denoising_step_list": [1000, 500, 0]}


def _omni_encoder():
    """Qwen2.5-Omni, which reads the prompt and the speech."""
    roles = ("audio", "audio_bos", "audio_eos", "image", "video", "vision_bos", "vision_eos")
    tokenizer = parts.qwen_tokenizer(extra_special_tokens={f"{role}_token": f"<|{role}|>" for role in roles})
    ids = {role: tokenizer.convert_tokens_to_ids(f"<|{role}|>") for role in roles}
    audio = {"encoder_layers": 2, "encoder_attention_heads": 2, "encoder_ffn_dim": 16, "d_model": 16}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
    config = t.Qwen2_5OmniThinkerConfig(
        audio_config=audio | {"num_mel_bins": 16, "output_dim": WIDTH},
        vision_config=vision | {"out_hidden_size": WIDTH, "fullatt_block_indexes": [0]},
        text_config=parts.qwen_text_sizes(),
        audio_token_index=ids["audio"],
        image_token_index=ids["image"],
        video_token_index=ids["video"],
        audio_start_token_id=ids["audio_bos"],
        audio_end_token_id=ids["audio_eos"],
        vision_start_token_id=ids["vision_bos"],
    )
    template = (
        "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for c in m.content %}"
        "{{ c.text if c.type == 'text' else '<|audio_bos|><|audio|><|audio_eos|>' }}"
        "{% endfor %}<|im_end|>\n{% endfor %}"
    )
    processor = t.Qwen2_5OmniProcessor(
        image_processor=t.Qwen2VLImageProcessor(),
        video_processor=t.Qwen2VLVideoProcessor(),
        feature_extractor=t.WhisperFeatureExtractor(feature_size=16, chunk_length=30),
        tokenizer=tokenizer,
        chat_template=template,
    )
    return {"text_encoder": t.Qwen2_5OmniThinkerForConditionalGeneration(config), "tokenizer": processor}


def _kandinsky(scheduler, predictions=1):
    transformer = d.KandinskyS2VTransformer3DModel(
        in_visual_dim=4,
        out_visual_dim=4 * predictions,
        in_text_dim=WIDTH,
        in_text_dim2=WIDTH,
        in_audio_dim=WIDTH,
        time_dim=16,
        frame_buckets=(1, 2, 4),
        model_dim=WIDTH,
        ff_dim=WIDTH,
        num_text_blocks=1,
        num_audio_blocks=1,
        num_visual_blocks=LAYERS,
        axes_dims=(4, 6, 6),
        audio_inject_layers=(0, 2),
    )
    vae = d.AutoencoderKLHunyuanVideo(
        latent_channels=4, block_out_channels=(4,) * 4, layers_per_block=1, norm_num_groups=2
    )
    others = {"text_encoder_2": clip(), "tokenizer_2": clip_tokenizer(), "scheduler": scheduler}
    return {"transformer": transformer, "vae": vae} | others | _omni_encoder()


def kandinsky_s2v():
    return _kandinsky(FLOW(shift=5.0))


def kandinsky_s2v_distilled():
    scheduler = d.PiflowScheduler(n_grid=2, num_policy_substeps=4)
    return _kandinsky(scheduler, predictions=2)


def _ltx2_parts():
    transformer = d.LTX2VideoTransformer3DModel(
        in_channels=4,
        out_channels=4,
        num_layers=LAYERS,
        cross_attention_dim=16,
        caption_channels=WIDTH,
        audio_in_channels=8,
        audio_out_channels=8,
        audio_num_attention_heads=2,
        audio_attention_head_dim=4,
        audio_cross_attention_dim=8,
        **heads(size=8),
    )
    connector = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 1}
    connectors = LTX2TextConnectors(
        caption_channels=WIDTH,
        text_proj_in_factor=LAYERS + 1,
        **{
            f"{kind}_connector_{name}": size
            for kind in ("video", "audio")
            for name, size in connector.items()
        },
    )
    vae = d.AutoencoderKLLTX2Video(
        latent_channels=4,
        block_out_channels=(8, 16, 32, 64),
        decoder_block_out_channels=(8, 16, 32),
        layers_per_block=(1,) * 5,
        decoder_layers_per_block=(1,) * 4,
        decoder_spatial_padding_mode="zeros",
        spatial_compression_ratio=32,
        temporal_compression_ratio=8,
    )
    audio_vae = d.AutoencoderKLLTX2Audio(
        base_channels=8, ch_mult=(1, 1, 1), num_res_blocks=1, latent_channels=2, mel_bins=16
    )
    vocoder = LTX2Vocoder(**_VOCODER, output_sampling_rate=6000)
    encoder = t.Gemma3TextModel(t.Gemma3TextConfig(**decoder_sizes()))
    models = {"transformer": transformer, "connectors": connectors, "text_encoder": encoder}
    return models | {"vae": vae, "audio_vae": audio_vae, "vocoder": vocoder, "tokenizer": byte_tokenizer()}


def echo():
    return _ltx2_parts()


def ltx2():
    """Like LTX-2.0, it has neither a duration head nor a prompt enhancer."""
    return _ltx2_parts() | {"scheduler": FLOW(use_dynamic_shifting=True)}


def ltx25():
    """Its vocoder doubles the sample rate, and is of another class than the blocks declare."""
    decoder = d.LTX2VideoDiffusionDecoderModel(
        latent_channels=4,
        decoder_head_dim=16,
        decoder_stage_channels=(16,) * 5,
        decoder_stage_depths=(1,) * 5,
        decoder_stage_kernels=((1, 1, 1),) * 4,
        decoder_upsample_channel_reductions=(1,) * 4,
        decoder_stage5_kernel=(3, 3, 3),
        decoder_t_emb_dim=16,
    )
    head = LTX2DurationHead(WIDTH, WIDTH, pooler_hidden_dim=8, mlp_hidden_dim=8)
    vocoder = LTX2VocoderWithBWE(
        **_VOCODER,
        **{f"bwe_{name}": value for name, value in _VOCODER.items()},
        hop_length=30,
        num_mel_channels=16,
        input_sampling_rate=6000,
        output_sampling_rate=12_000,
    )
    return ltx2() | {"diffusion_decoder": decoder, "duration_head": head, "vocoder": vocoder}


def _h3_workflows(plain, references):
    keyframes = {"image": parts.photo(), "last_image": parts.photo(1)}
    return {"t2va": plain, "fl2va": plain | keyframes, "ref2va": plain | {"references": references}}


CLIP = {"prompt": PROMPT, "width": 32, "height": 32}
STEPS = {"num_inference_steps": 3}
H3 = CLIP | {"num_frames": 124}  # The shortest that MiniMax-H3 makes.
VOICE = sine(2, H3_RATE, (440, 660))
H3_REFERENCES = [
    h3.MiniMaxH3ImageReference(parts.photo()),
    h3.MiniMaxH3AudioReference(torch.tensor(VOICE), H3_RATE),
]
H3_FORMS = {"ref2va": {"references": [parts.photo(), audio_file(VOICE, H3_RATE)]}}
SPEECH = {"image": parts.photo(size=(64, 64)), "audio": sine(1.5, SPEECH_RATE)[0], "num_latent_frames": 8}
SPEECH |= CLIP | STEPS | {"width": 64, "height": 64}
SPEECH_FORMS = {"speech2video": {"audio": audio_file(SPEECH["audio"][None], SPEECH_RATE)}}
ECHO = CLIP | {"num_frames": 9, "sigmas": [1.0, 0.5, 0.0]}
LTX2 = CLIP | STEPS | {"num_frames": 9, "max_sequence_length": 128}
LTX2_WORKFLOWS = {
    "text2video": LTX2,
    "image2video": LTX2 | {"image": parts.photo()},
    "condition": LTX2 | {"conditions": [LTX2VideoCondition(parts.photo(), index=1, strength=0.5)]},
    "in_context": LTX2 | {"reference_conditions": [LTX2ReferenceCondition(parts.photo())]},
}
LTX2_FORMS = {
    "condition": {
        "conditions": [parts.photo()],
        "extra_params": {"conditions": [{"index": 1, "strength": 0.5}]},
    },
    "in_context": {"reference_conditions": [parts.photo()]},
}
FAMILIES = {
    "modular-minimax-h3": Family(
        "MiniMax-H3",
        "MiniMaxH3ModularPipeline",
        minimax_h3,
        _h3_workflows(H3 | STEPS, H3_REFERENCES),
        forms=H3_FORMS,
        output="videos",
        everyday=True,
    ),
    "modular-pika-h3-flex": Family(
        "Pika H3 Flex",
        "PikaH3FlexModularPipeline",
        pika_h3_flex,
        _h3_workflows(H3, [pika.PikaH3FlexImageReference(parts.photo())]),
        forms={"ref2va": {"references": [parts.photo()]}},
        output="videos",
    ),
    "modular-kandinsky-s2v": Family(
        "Kandinsky S2V",
        "KandinskyS2VModularPipeline",
        kandinsky_s2v,
        {"speech2video": SPEECH},
        forms=SPEECH_FORMS,
        output="videos",
        everyday=True,
    ),
    "modular-kandinsky-s2v-distilled": Family(
        "Kandinsky S2V, distilled",
        "KandinskyS2VDistilledModularPipeline",
        kandinsky_s2v_distilled,
        {"speech2video": SPEECH},
        forms=SPEECH_FORMS,
        output="videos",
    ),
    "modular-echo": Family(
        "Echo",
        "EchoModularPipeline",
        echo,
        {
            "text2video": ECHO,
            "image2video": ECHO | {"image": parts.photo()},
            "memory": ECHO | {"memory_images": [parts.photo(1), parts.photo(2)]},
        },
        output="videos",
    ),
    "modular-ltx2": Family(
        "LTX-2", "LTX2ModularPipeline", ltx2, LTX2_WORKFLOWS, forms=LTX2_FORMS, output="videos"
    ),
    "modular-ltx25": Family(
        "LTX-2.5", "LTX25ModularPipeline", ltx25, LTX2_WORKFLOWS, forms=LTX2_FORMS, output="videos"
    ),
}
