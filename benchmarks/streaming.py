"""A Flux-shaped DiT with random weights, resident against streamed, beside the link's measured rate."""

import copy
import statistics
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import FluxTransformer2DModel

from diffusion_worker.offload.engine import Engine
from diffusion_worker.offload.placement import Placement, spread
from diffusion_worker.offload.topology import find_blocks
from diffusion_worker.platforms.base import Platform


@dataclass(frozen=True)
class Shape:
    heads: int
    double_blocks: int
    single_blocks: int
    dtype: torch.dtype
    image_tokens: tuple[int, ...]
    text_tokens: int


# FLUX.1's blocks, a third as many (7.6 GB), at 512 and 1024 pixels square and at a video's length.
GPU = Shape(24, 6, 13, torch.bfloat16, (1024, 4096, 16384), 512)
CPU = Shape(3, 4, 8, torch.float32, (256,), 32)


def build(shape: Shape) -> Any:
    with init_empty_weights():
        model = FluxTransformer2DModel(
            num_attention_heads=shape.heads,
            num_layers=shape.double_blocks,
            num_single_layers=shape.single_blocks,
        )
    model = model.to(shape.dtype).to_empty(device="cpu").eval().requires_grad_(False)
    # Drawing billions of numbers would take minutes. Each weight is cut from another place in one pool.
    generator = torch.Generator().manual_seed(0)
    pool = (
        torch.randn(2 * max(p.numel() for p in model.parameters()), generator=generator)
        .mul_(0.02)
        .to(shape.dtype)
    )
    for weight in model.parameters():
        start = int(torch.randint(len(pool) // 2, (), generator=generator))
        weight.copy_(pool[start : start + weight.numel()].view_as(weight))
    return model


def inputs(shape: Shape, tokens: int, device: torch.device) -> dict[str, torch.Tensor]:
    generator = torch.Generator().manual_seed(tokens)
    sizes = {
        "hidden_states": (1, tokens, 64),
        "encoder_hidden_states": (1, shape.text_tokens, 4096),
        "pooled_projections": (1, 768),
        "timestep": (1,),
        "img_ids": (tokens, 3),
        "txt_ids": (shape.text_tokens, 3),
    }
    return {
        name: torch.rand(size, generator=generator).to(device, shape.dtype) for name, size in sizes.items()
    }


def steady_seconds(step: Callable[[], object], platform: Platform, steps: int = 5) -> float:
    """The median step, after two to warm up. The host waits after each, as a scheduler makes it do."""
    times = []
    for _ in range(steps + 2):
        started = time.perf_counter()
        step()
        platform.compute.synchronize()
        times.append(time.perf_counter() - started)
    return statistics.median(times[2:])


def link_rate(platform: Platform, size: int) -> float:
    """Bytes a second from exact-size pinned memory, in copies queued back to back."""
    with ExitStack() as undo:
        (source,), target, stream = platform.pinned(size, undo), platform.allocate(size), platform.stream()
        undo.callback(stream.synchronize)
        source.fill_(1)
        platform.check()

        def copy_eight() -> None:
            for _ in range(8):
                stream.copy(target, source)
            stream.synchronize()

        return 8 * size / steady_seconds(copy_eight, platform, 3)


def engine_for(
    model: Any, platform: Platform, mode: Any, resident: int = 0, pin: bool = True
) -> tuple[Any, Engine]:
    """A twin that shares the model's host tensors, since an engine takes the weights that it is given."""
    twin = copy.deepcopy(model, {id(weight): weight for weight in model.parameters()})
    blocks = tuple(find_blocks(twin))
    placement = Placement(
        "dit", "dit", mode, blocks, frozenset(blocks[n] for n in spread(resident, len(blocks)))
    )
    return twin, Engine({"dit": twin}, [placement], platform, pin)


def compare(model: Any, shape: Shape, platform: Platform) -> dict[str, Any]:
    """Each setting's step time against the bound: max(resident step, streamed bytes / link rate)."""
    cases = {tokens: inputs(shape, tokens, platform.device) for tokens in shape.image_tokens}
    weights = sum(weight.nbytes for weight in model.parameters())
    rate, rows = link_rate(platform, min(2**28, weights // 8)), []
    resident, engine = engine_for(model, platform, "device")
    with closing(engine):
        expected = {tokens: resident(**given).sample.cpu() for tokens, given in cases.items()}
        compute = {tokens: _time(resident, given, platform) for tokens, given in cases.items()}
    for kept, pin in ((0, True), ((shape.double_blocks + shape.single_blocks) // 3, True), (0, False)):
        started = time.perf_counter()
        streamed, engine = engine_for(model, platform, "streamed", kept, pin)
        enabling, usage = time.perf_counter() - started, engine.usage["dit"]
        moving = usage.weight - usage.non_block - usage.resident
        with closing(engine):
            for tokens, given in cases.items():
                seconds, bound = _time(streamed, given, platform), max(compute[tokens], moving / rate)
                error = (streamed(**given).sample.cpu().float() - expected[tokens].float()).abs().max()
                row = {"imageTokens": tokens, "residentBlocks": kept, "pinned": pin, "streamedBytes": moving}
                times = {
                    "residentSeconds": compute[tokens],
                    "transferSeconds": moving / rate,
                    "stepSeconds": seconds,
                }
                memory = {
                    "deviceWeightBytes": usage.weight - moving + engine.ring_bytes,
                    "pinnedBytes": usage.pinned,
                }
                outcome = {
                    "stepOverBound": seconds / bound,
                    "relativeError": float(error / expected[tokens].abs().max()),
                }
                rows.append(
                    row
                    | times
                    | outcome
                    | memory
                    | {"enableSeconds": enabling, "fallbacks": [str(f) for f in engine.fallbacks]}
                )
    return {"weightBytes": weights, "linkBytesPerSecond": rate, "rows": rows}


def _time(model: Any, given: dict[str, torch.Tensor], platform: Platform) -> float:
    with torch.no_grad():
        return steady_seconds(lambda: model(**given), platform)
