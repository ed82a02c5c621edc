"""Builds DiTs of real shapes with random weights, and copies of them with offload enabled."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch
from accelerate import init_empty_weights
from diffusers import FluxTransformer2DModel, WanTransformer3DModel

from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.offload.block_discovery import find_blocks
from diffusion_worker.offload.manager import OffloadManager
from diffusion_worker.offload.placement import Placement
from diffusion_worker.offload.pool import DevicePool
from diffusion_worker.platforms.base import Platform


@dataclass(frozen=True)
class Shape:
    """The dimensions of a DiT, and the numbers of tokens to run it with."""

    family: Literal["flux", "wan"]
    heads: int
    blocks: int
    dtype: torch.dtype
    image_tokens: tuple[int, ...]
    text_tokens: int
    head_size: int = 128


# A third of FLUX.1's blocks, and a quarter of Wan 14B's. Each model is about 7.5 GB.
GPU = (
    Shape("flux", 24, 19, torch.bfloat16, (1024, 4096), 512),
    Shape("wan", 40, 10, torch.bfloat16, (2048, 16384), 512),
)
CPU = Shape("flux", 3, 12, torch.float32, (256,), 32)
# FLUX.1's 57 blocks at half its width. It is about 6 GB.
FLUX_PROPORTIONS = Shape("flux", 12, 57, torch.bfloat16, (4096, 8192, 12288), 512)
SEVERAL_GB = Shape("flux", 12, 15, torch.float32, (16,), 8)
TINY = Shape("flux", 2, 57, torch.float32, (4,), 4, head_size=8)
REHEARSAL = (Shape("flux", 1, 9, torch.float32, (64,), 8), Shape("wan", 1, 9, torch.float32, (64,), 8))


def build(shape: Shape, copied: bool = True) -> Any:
    sizes = {"num_attention_heads": shape.heads, "attention_head_dim": shape.head_size}
    with init_empty_weights(include_buffers=False):
        if shape.family == "wan":
            model = WanTransformer3DModel(**sizes, num_layers=shape.blocks, ffn_dim=shape.heads * 1728 // 5)
        else:
            rope = (16, 56, 56) if shape.head_size == 128 else (shape.head_size - 4, 2, 2)
            double = shape.blocks // 3
            model = FluxTransformer2DModel(
                **sizes, num_layers=double, num_single_layers=shape.blocks - double, axes_dims_rope=rope
            )
    return filled(model, shape.dtype, copied)


def filled(model: Any, dtype: torch.dtype, copied: bool = True, seed: int = 0) -> Any:
    """Give a model random weights.

    Drawing billions of numbers would take minutes, so each weight is copied from a random place in one pool.
    Unless they are `copied`, they stay views of it.
    """
    generator = torch.Generator().manual_seed(seed)
    pool = (
        torch.randn(2 * max(p.numel() for p in model.parameters()), generator=generator).mul_(0.02).to(dtype)
    )
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            start = int(torch.randint(len(pool) // 2, (), generator=generator))
            values = pool[start : start + weight.numel()].view(weight.shape)
            values = values.clone() if copied else values
            setattr(module, name, torch.nn.Parameter(values, requires_grad=False))
    return model.eval()


def inputs(shape: Shape, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(tokens)
    sizes: dict[str, tuple[int, ...]] = {
        "encoder_hidden_states": (1, shape.text_tokens, 4096),
        "timestep": (1,),
    }
    if shape.family == "wan":
        sizes["hidden_states"] = (1, 16, tokens // 64, 16, 16)
    else:
        sizes |= {"hidden_states": (1, tokens, 64), "pooled_projections": (1, 768)}
        sizes |= {"img_ids": (tokens, 3), "txt_ids": (shape.text_tokens, 3)}
    return {
        name: torch.rand(size, generator=generator).to(device, shape.dtype) for name, size in sizes.items()
    }


def twin_of(model: Any) -> Any:
    """A model that shares this one's host tensors, since an offloader takes the weights that it is given."""
    weights = {
        id(weight): torch.nn.Parameter(weight.data, requires_grad=False) for weight in model.parameters()
    }
    return copy.deepcopy(model, weights)


def offloaded(
    model: Any,
    platform: Platform,
    mode: Any,
    resident: int = 0,
    pin: bool = True,
    parallel_state: ParallelState | None = None,
    compressed: bool = False,
    prepare: Callable[[Any], object] = lambda _: None,
) -> tuple[Any, OffloadManager]:
    """`prepare` gets the copy first, for the wrappers that lie inside those of offload."""
    prepare(twin := twin_of(model))
    placement = Placement("dit", "dit", mode, tuple(find_blocks(twin)), compressed=compressed).with_resident(
        resident
    )
    return twin, OffloadManager(
        {"dit": twin}, [placement], DevicePool(platform), pin, parallel_state=parallel_state
    )
