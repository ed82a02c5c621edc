"""Two conventions of MiniMax-H3's LoRAs, which neither their names for layers nor their shapes show.

Its fused `qkv_proj` has two orders of rows. Most trainers stack all queries, all keys and all values. But
DiffSynth-Studio keeps the raw checkpoint's order, in which each head has its three together. As in diffusers,
such a file is known by peft's `.default` after the original name.
"""

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from diffusion_worker.lora.keys import Layer, flat
from diffusion_worker.pipelines.pipeline_info import PipelineInfo

_BY_ROW = ("up", "up_bias", "magnitude")  # The parts that have a value or a row for each row of the layer.


def with_stacked_qkv(layers: Sequence[Layer], info: PipelineInfo) -> Sequence[Layer]:
    """The layers, with DiffSynth-Studio's rows in the order of other trainers."""
    if (config := _config(info)) is None:
        return layers
    heads, width = config.num_attention_heads, config.attention_head_dim

    def stacked(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.shape[:1] != (3 * heads * width,):  # Matching refuses it, and gives both sizes.
            return tensor
        return torch.unflatten(tensor, 0, (heads, 3, width)).transpose(0, 1).flatten(0, 2)

    return [
        replace(layer, tensors={p: stacked(t) if p in _BY_ROW else t for p, t in layer.tensors.items()})
        if flat(layer.name).endswith("attn_qkv_proj") and layer.keys.get("up", "").endswith(".default.weight")
        else layer
        for layer in layers
    ]


def header_alpha(header: Mapping[str, str], layers: Sequence[Layer], info: PipelineInfo) -> float | None:
    """The alpha of all layers, which a file with no keys for alphas may have in its header."""
    if _config(info) is not None and not any("alpha" in layer.keys for layer in layers):
        with suppress(KeyError, ValueError):
            return alpha if math.isfinite(alpha := float(header["alpha"])) else None
    return None


def _config(info: PipelineInfo) -> Any:
    dits = (dit for dit in info.dits.values() if type(dit).__name__ == "MiniMaxH3Transformer3DModel")
    return next((dit.config for dit in dits), None)
