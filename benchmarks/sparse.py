"""Checkpoints of sparse files: real headers and sizes, with weights that are all zero and take no disk."""

import json
import shutil
import struct
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers

from benchmarks.common import ROOT
from diffusion_worker.compat import diffusers_compat

TOY = ROOT / "examples/models/toy-flux"


def write_weights(
    folder: Path,
    tensors: Mapping[str, torch.Tensor],
    shards: int,
    stem: str = "diffusion_pytorch_model",
    float32: Collection[str] = (),
) -> None:
    """A bfloat16 checkpoint with these tensors' names and shapes. Those named in `float32` are kept so."""
    names, index = list(tensors), {}
    for shard in range(shards):
        part = f"-{shard + 1:05}-of-{shards:05}" if shards > 1 else ""
        file, header, end = f"{stem}{part}.safetensors", dict[str, Any](__metadata__={"format": "pt"}), 0
        for name in sorted(names[shard::shards], key=lambda name: name not in float32):
            dtype, size = ("F32", 4) if name in float32 else ("BF16", 2)
            offsets = [end, end := end + size * tensors[name].numel()]
            header[name] = {"dtype": dtype, "shape": list(tensors[name].shape), "data_offsets": offsets}
            index[name] = file
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)  # As safetensors does, so that every tensor is aligned.
        with (folder / file).open("wb") as out:
            out.write(struct.pack("<Q", len(text)) + text)
            out.truncate(8 + len(text) + end)
    if shards > 1:
        listing = {"metadata": {}, "weight_map": index}
        (folder / f"{stem}.safetensors.index.json").write_text(json.dumps(listing))


def write_flux(folder: Path, small: bool = False) -> None:
    """A FluxPipeline in FLUX.1-schnell's shapes, or in the toy's. The tokenizers are always the toy's."""
    shutil.copytree(TOY, folder, ignore=shutil.ignore_patterns("*.safetensors"))
    with torch.device("meta"):
        models = _toy_models() if small else _flux_models()
    for name, model in models.items():
        shards, weights = {"transformer": 3, "text_encoder_2": 2}.get(name, 1), dict(model.named_parameters())
        if isinstance(model, diffusers.ModelMixin):
            model.save_config(folder / name)
            write_weights(folder / name, weights, shards)
        else:
            model.config.dtype = torch.bfloat16
            model.config.save_pretrained(folder / name)
            write_weights(folder / name, weights, shards, "model")


def write_minimax_h3(folder: Path) -> None:
    """MiniMax-H3 in its full size, with the tokenizer and the processor of the tests.

    diffusers' classes have its configs as their defaults. Its encoder is Qwen3-VL-32B.
    """
    from tests.modular_zoo import parts

    rope = {
        "rope_type": "default",
        "rope_theta": 5e6,
        "mrope_section": [24, 20, 20],
        "mrope_interleaved": True,
    }
    text = {"hidden_size": 5120, "intermediate_size": 25600, "num_hidden_layers": 64, "head_dim": 128}
    text |= {"num_attention_heads": 64, "num_key_value_heads": 8}
    qwen = transformers.Qwen3VLConfig(
        text_config={**text, "rope_parameters": rope},
        vision_config={"out_hidden_size": 5120},
        dtype="bfloat16",
        **parts.VISION_TOKEN_IDS,
    )
    with torch.device("meta"):
        models: dict[str, Any] = {
            "text_encoder": transformers.Qwen3VLForConditionalGeneration(qwen),
            "transformer": diffusers.MiniMaxH3Transformer3DModel(),
            "transformer_ref": diffusers.MiniMaxH3Transformer3DModel(),
            "vae": diffusers.AutoencoderKLMiniMaxH3(),
            "audio_vae": diffusers.AutoencoderKLMiniMaxH3Audio(
                latents_mean=[0.0] * 32, latents_std=[1.0] * 32
            ),
        }
    others = {
        "tokenizer": parts.qwen_tokenizer(),
        "processor": parts.qwen3_vl_processor(),
        "scheduler": diffusers.MiniMaxH3Scheduler(),
        "audio_scheduler": diffusers.MiniMaxH3Scheduler(shift=3.0),
    }
    for name, model in models.items():
        weights = dict(model.state_dict())
        if isinstance(model, diffusers.ModelMixin):
            model.save_config(folder / name)
            kept = diffusers_compat.float32_modules(model)
            float32 = {key for key in weights if "vae" in name or not kept.isdisjoint(key.split("."))}
            write_weights(folder / name, weights, 1 if "vae" in name else 14, float32=float32)
        else:
            model.config.save_pretrained(folder / name)
            write_weights(folder / name, weights, 14, "model")
    index: dict[str, Any] = {
        "_class_name": "MiniMaxH3ModularPipeline",
        "_blocks_class_name": "MiniMaxH3Blocks",
    }
    for name, part in (models | others).items():
        if name in others:
            part.save_pretrained(folder / name)
        kind = [type(part).__module__.partition(".")[0], type(part).__name__]
        place = {"pretrained_model_name_or_path": "MiniMaxAI/MiniMax-H3", "subfolder": name}
        index[name] = [*kind, {"type_hint": kind, **place}]
    (folder / "modular_model_index.json").write_text(json.dumps(index))


def flux_vae() -> Any:
    return diffusers.AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        latent_channels=16,
        sample_size=1024,
        scaling_factor=0.3611,
        shift_factor=0.1159,
        use_quant_conv=False,
        use_post_quant_conv=False,
    )


def _flux_models() -> dict[str, Any]:
    clip_l = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=3072, num_attention_heads=12, num_hidden_layers=12
    )
    t5_xxl = transformers.T5Config(
        d_model=4096, d_ff=10240, d_kv=64, num_heads=64, num_layers=24, feed_forward_proj="gated-gelu"
    )
    return {
        "transformer": diffusers.FluxTransformer2DModel(),
        "text_encoder": transformers.CLIPTextModel(clip_l),
        "text_encoder_2": transformers.T5EncoderModel(t5_xxl),
        "vae": flux_vae(),
    }


def _toy_models() -> dict[str, Any]:
    def of_diffusers(kind: Any, name: str) -> Any:
        return kind.from_config(kind.load_config(TOY / name))

    def of_transformers(kind: Any, name: str) -> Any:
        return kind(kind.config_class.from_pretrained(TOY / name))

    return {
        "transformer": of_diffusers(diffusers.FluxTransformer2DModel, "transformer"),
        "text_encoder": of_transformers(transformers.CLIPTextModel, "text_encoder"),
        "text_encoder_2": of_transformers(transformers.T5EncoderModel, "text_encoder_2"),
        "vae": of_diffusers(diffusers.AutoencoderKL, "vae"),
    }
