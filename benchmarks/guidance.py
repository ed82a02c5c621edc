"""Times guided steps of Qwen-Image's DiT with all blocks streamed, beside other offloaders.

Each contender runs whole requests, so the first step, whose passes never share a trip, is in its time.
"""

import gc
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from accelerate import init_empty_weights
from diffusers import FlowMatchEulerDiscreteScheduler, QwenImageTransformer2DModel
from diffusers.modular_pipelines.qwenimage.modular_blocks_qwenimage import QwenImageCoreDenoiseStep
from torch.overrides import TorchFunctionMode

from benchmarks import models, peers
from benchmarks.common import Figures
from diffusion_api.reasons import describe
from diffusion_worker.acceleration.shared_passes.sharing import PassSharing
from diffusion_worker.acceleration.shared_passes.snapshot import Snapshot
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.offload.block_discovery import find_blocks
from diffusion_worker.offload.manager import OffloadManager
from diffusion_worker.offload.placement import Placement
from diffusion_worker.offload.pool import DevicePool
from diffusion_worker.platforms.base import Platform
from diffusion_worker.platforms.emulated import Emulated
from diffusion_worker.rank.compression import decode_rate

RESIDENT, OURS = "resident", peers.OURS
PEERS = [name for name in peers.OFFLOADERS if name != OURS]
_H100_TRANSFER_OVER_COMPUTE = 4.2  # For one pass of Qwen-Image at 1024x1024.
_DECODE_OVER_LINK = 8  # The least at which a worker compresses blocks without timing them.


@dataclass(frozen=True)
class Workload:
    """The sizes of the DiT and of a request. Each pass has a prompt of its own length."""

    blocks: int
    heads: int
    side: int  # In tokens.
    steps: int
    prompt_tokens: tuple[int, ...] = (120, 6)
    modular: bool = False  # The modular pipeline's own blocks and guider call the DiT.


FULL_SIZE = Workload(60, 24, 64, 12)
EMULATED = Workload(12, 1, 16, 12, (12, 6))
MODULAR = replace(EMULATED, modular=True)
REHEARSAL = Workload(5, 1, 2, 3, (4, 2))


@dataclass
class _Contender:
    """A DiT that is ready to run, the context for each request, and the bytes that it has copied so far."""

    dit: Any
    around: Callable[..., AbstractContextManager[object]] = lambda _: nullcontext()
    copied: Callable[[], int] | None = None


class _Uploads(TorchFunctionMode):
    """Counts the bytes of blocks that another offloader moves to `DEVICE`, which stands in for a GPU."""

    DEVICE = torch.device("cpu", 0)

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.size, self._weights = 0, {weight.data_ptr() for weight in model.transformer_blocks.parameters()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.to and args[0].data_ptr() in self._weights:
            given = (*args[1:], *(kwargs or {}).values())
            if any(isinstance(each, torch.device) and each == self.DEVICE for each in given):
                self.size += args[0].nbytes
                return args[0]
        return func(*args, **(kwargs or {}))


def build(workload: Workload) -> Any:
    with init_empty_weights(include_buffers=False):
        model = QwenImageTransformer2DModel(num_layers=workload.blocks, num_attention_heads=workload.heads)
    # At full size, a copy of each weight would leave no room for the other offloaders' pinned memory.
    return models.filled(model, torch.bfloat16, copied=workload is not FULL_SIZE)


def measure(model: Any, workload: Workload, platform: Platform, rounds: int) -> Iterator[dict[str, Any]]:
    """A row for each contender, one after another. The resident one is first, and gives the right output."""
    contenders: dict[str, Callable[[Any, Platform], Any]] = {
        RESIDENT: _resident,
        "neither gain": partial(_ours, shares=False, compressed=False),
        "compressed blocks alone": partial(_ours, shares=False),
        "shared trips alone": partial(_ours, compressed=False),
        OURS: _ours,
        **{name: partial(_peer, name) for name in PEERS},
    }
    size, expected = sum(weight.nbytes for weight in model.transformer_blocks.parameters()), None
    for name, start in contenders.items():
        gc.collect()
        platform.release_cached()
        try:
            with start(model, platform) as contender:
                _request(contender, workload, platform, steps=2)
                before = contender.copied() if contender.copied else 0
                runs = [_request(contender, workload, platform, workload.steps) for _ in range(rounds)]
                copied = (contender.copied() - before) / rounds / workload.steps if contender.copied else None
        except Exception as error:
            if name not in PEERS:
                raise
            yield {"offloader": name, "error": describe(error)}  # A peer's failure must not end the run.
            continue
        finally:
            contender = None
        expected = runs[0][0] if expected is None else expected
        yield {
            "offloader": name,
            "stepSeconds": statistics.median(sum(seconds) for _, seconds in runs) / workload.steps,
            "laterStepSeconds": statistics.median(each for _, seconds in runs for each in seconds[1:]),
            "bytesOverBlocks": copied and copied / size,
            "sameBits": all(torch.equal(output, expected) for output, _ in runs),
        }


def speedups(rows: list[dict[str, Any]], key: str = "stepSeconds") -> Figures:
    """How many times as fast we are as each other offloader."""
    seconds = {row["offloader"]: row[key] for row in rows if key in row}
    return {name: taken / seconds[OURS] for name, taken in seconds.items() if name not in (OURS, RESIDENT)}


def emulated(workload: Workload) -> Iterator[Figures]:
    """On a link that is at least as slow beside this CPU as PCIe 5 is beside an H100.

    The peers cannot use that link. So their bytes are counted, and they are credited with a perfect overlap.
    """
    model = build(workload)
    size = sum(weight.nbytes for weight in model.transformer_blocks.parameters())
    with _resident(model, Emulated()) as resident:
        a_pass = statistics.median(_request(resident, workload, Emulated(), 9)[1]) / 2
    decoding = decode_rate(Emulated().codec(), Emulated(), size // workload.blocks)
    platform = Emulated(
        link_rate=min(size / (_H100_TRANSFER_OVER_COMPUTE * a_pass), decoding / _DECODE_OVER_LINK)
    )
    yield {"a pass's transfer / its compute": size / platform.link_rate / a_pass}
    rows = list(measure(model, workload, platform, rounds=1))
    for row in (row for row in rows if row["offloader"] in PEERS):
        row["stepSeconds"] = row["laterStepSeconds"] = row["bytesOverBlocks"] * size / platform.link_rate
    assert all(row["sameBits"] for row in rows)
    yield {f"{row['offloader']}: a step, ms": 1000 * row["stepSeconds"] for row in rows}
    yield {
        f"{row['offloader']}: bytes a step / the blocks' bytes": row["bytesOverBlocks"] for row in rows[1:]
    }
    for key, steps in (("stepSeconds", "over 12 steps"), ("laterStepSeconds", "after the first step")):
        seconds = {row["offloader"]: row[key] for row in rows[1:]}
        peer = min(seconds.pop(name) for name in PEERS)
        yield {f"{name}: speed / the faster peer, {steps}": peer / taken for name, taken in seconds.items()}


def cost_to_one_pass() -> Figures:
    """A request of four steps with one pass each, on a link without a limit, where the cost shows most."""
    workload, platform = Workload(12, 2, 6, 4, (12,)), Emulated()
    model = build(workload)
    plain, figures = partial(_ours, model, platform, compressed=False), {}
    with plain(shares=False) as without, plain() as sharing:
        unguided = replace(sharing, around=partial(sharing.around, may_guide=False))
        for name, ours in (("without guidance", unguided), ("whose guidance is one batch", sharing)):
            order = (without, ours, ours, without)  # So that a drift in speed affects both alike.
            rounds = [[sum(_request(each, workload, platform, 4)[1]) for each in order] for _ in range(40)]
            ratio = statistics.median((b + c) / (a + d) for a, b, c, d in rounds)
            figures[f"a request {name}, with sharing / without"] = ratio
    with init_empty_weights(include_buffers=False):
        full_size = QwenImageTransformer2DModel()
    snapshots = []
    for _ in range(9):
        began = time.perf_counter()
        Snapshot(full_size)
        snapshots.append(time.perf_counter() - began)
    return figures | {"a snapshot of the full-size Qwen-Image, ms": 1000 * statistics.median(snapshots)}


def _request(
    contender: _Contender, workload: Workload, platform: Platform, steps: int
) -> tuple[torch.Tensor, list[float]]:
    """Call the DiT as QwenImagePipeline does. Returns the latents, and each step's seconds."""
    generator, side = torch.Generator().manual_seed(0), workload.side
    latents, *prompts = (
        torch.randn(1, *size, generator=generator).to(platform.device, torch.bfloat16)
        for size in ((side * side, 64), *((tokens, 3584) for tokens in workload.prompt_tokens))
    )
    if workload.modular:
        return _modular_request(contender, platform, steps, side, latents, prompts)
    timesteps = torch.linspace(1000, 100, steps).to(platform.device, torch.bfloat16)
    seconds: list[float] = []
    with torch.no_grad(), contender.around(lambda: len(seconds)):
        for timestep in timesteps.split(1):
            began = time.perf_counter()
            first, *others = (
                contender.dit(
                    hidden_states=latents,
                    timestep=timestep / 1000,
                    encoder_hidden_states=prompt,
                    img_shapes=[[(1, side, side)]],
                    return_dict=False,
                )[0]
                for prompt in prompts
            )
            latents = latents - (first + sum(3 * (first - other) for other in others)) / steps
            platform.compute.synchronize()
            seconds.append(time.perf_counter() - began)
    return latents.cpu(), seconds


def _modular_request(
    contender: _Contender, platform: Platform, steps: int, side: int, latents: Any, prompts: list[Any]
) -> tuple[torch.Tensor, list[float]]:
    """Run the denoising blocks of QwenImageModularPipeline, whose guider makes two passes a step."""
    pipeline: Any = QwenImageCoreDenoiseStep().init_pipeline()
    scheduler: Any = FlowMatchEulerDiscreteScheduler()
    pipeline.update_components(transformer=contender.dit, scheduler=scheduler)
    pipeline.set_progress_bar_config(disable=True)
    inputs = {"latents": latents, "height": 16 * side, "width": 16 * side, "num_inference_steps": steps}
    for name, prompt in zip(("prompt_embeds", "negative_prompt_embeds"), prompts, strict=True):
        inputs |= {name: prompt, f"{name}_mask": prompt.new_ones(prompt.shape[:2], dtype=torch.long)}
    step, ends = scheduler.step, [time.perf_counter()]

    def timed_step(*args: Any, **kwargs: Any) -> Any:
        output = step(*args, **kwargs)
        platform.compute.synchronize()
        ends.append(time.perf_counter())
        return output

    scheduler.step = timed_step
    with torch.no_grad(), contender.around(lambda: len(ends)):
        return pipeline(**inputs, output="latents").cpu(), [end - start for start, end in pairwise(ends)]


@contextmanager
def _resident(model: Any, platform: Platform) -> Iterator[_Contender]:
    yield _Contender(models.twin_of(model).to(platform.device))


@contextmanager
def _ours(
    model: Any, platform: Platform, shares: bool = True, compressed: bool = True
) -> Iterator[_Contender]:
    dits = {"dit": (dit := models.twin_of(model))}
    placement = Placement(
        "dit", "dit", "streamed", tuple(find_blocks(dit)), compressed=compressed and platform.can_compress
    )
    blocks = {"dit": [dit.get_submodule(path) for path in placement.blocks]} if shares else {}
    with ExitStack() as undo:
        sharing = PassSharing(dits, blocks, None, platform, ParallelState(), undo)
        manager = OffloadManager(dits, [placement], DevicePool(platform))
        undo.callback(manager.close)
        sharing.attach(manager.streams)
        yield _Contender(dit, sharing.around, lambda: manager.stats["dit"].streamed)


@contextmanager
def _peer(name: str, model: Any, platform: Platform) -> Iterator[_Contender]:
    if platform.device.type != "cpu":
        with peers.OFFLOADERS[name](model, platform, 0) as dit:
            yield _Contender(dit)
        return
    stand_in = Emulated()
    stand_in.device = _Uploads.DEVICE
    with _Uploads(model) as uploads, peers.OFFLOADERS[name](model, stand_in, 0) as dit:
        yield _Contender(dit, copied=lambda: uploads.size)
