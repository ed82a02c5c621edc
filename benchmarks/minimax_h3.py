"""Plans MiniMax-H3 at its full size for one GPU, and checks that its default request fits beside the weights.

The checkpoint is sparse files, and `diffusionctl plan` reads it as it would the real one. The activations are
counted on torch's meta device, in diffusers' own classes and with an attention that keeps no scores, as on a
GPU. Nothing is computed. The command fails if plan finds no placement, or if the request would not fit in it.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import diffusers
import torch
import yaml
from diffusers.video_processor import VideoProcessor

from benchmarks import sparse
from benchmarks.common import BIN, ROOT
from diffusion_api.fields import as_size, quantity
from diffusion_worker.compat import diffusers_compat, torch_compat
from diffusion_worker.compat.torch_compat import TorchDispatchMode, tree_leaves
from diffusion_worker.planner.recommendation import CONTEXT_BYTES
from diffusion_worker.platforms.emulated_memory import CountedMemory

EXAMPLE = ROOT / "examples/minimax-h3-24gb.yaml"
_HEIGHT, _WIDTH, _TEXT_TOKENS = 768, 1344, 512
_LAYERS = 2  # A stack's peak is that of its second block.


class _Counting(TorchDispatchMode):
    """Shows each new tensor to a `CountedMemory`."""

    def __init__(self, memory: CountedMemory) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._memory = memory

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        for tensor in () if torch_compat.returns_alias(func) else tree_leaves(output):
            if isinstance(tensor, torch.Tensor):
                self._memory.count(tensor)
        return output


def _peak(run: Callable[[], object]) -> int:
    def attention(query: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return torch.empty_like(query)

    memory, fused = CountedMemory(), mock.patch("torch.nn.functional.scaled_dot_product_attention", attention)
    with torch.device("meta"), torch.no_grad(), fused, _Counting(memory):
        run()
    return memory.take_peak()


def activations(frames: int) -> dict[str, int]:
    """The peak bytes of one call of the DiT, and of decoding, for a clip of 17n + 5 frames."""
    latents = (24, (frames - 5) // 17 * 5 + 2, _HEIGHT // 16, _WIDTH // 16)
    video, audio = latents[1] * latents[2] * latents[3] // 4, 2 * round(40 * frames / 24)
    rows = video + audio + _TEXT_TOKENS
    with torch.device("meta"):
        dit: Any = diffusers.MiniMaxH3Transformer3DModel(num_layers=_LAYERS)
        vae: Any = diffusers.AutoencoderKLMiniMaxH3(decoder_num_layers=_LAYERS)
    for name, module in dit.named_children():
        if name not in diffusers_compat.float32_modules(dit):
            module.to(torch.bfloat16)

    def denoise() -> None:
        text = torch.empty(1, _TEXT_TOKENS, 5120, dtype=torch.bfloat16)
        inputs = (torch.empty(1, video, 96), torch.empty(1, audio, 32), text, torch.empty(2))
        indices = (torch.arange(count) for count in (video, audio, _TEXT_TOKENS))
        dit(*inputs, torch.arange(rows), torch.arange(rows), torch.empty(rows, 3), *indices)

    def decode() -> None:
        pixels = vae.decode(torch.empty(1, *latents), return_dict=False)[0]
        pixels = (pixels.float() * 0.2 + 0.5).clamp(0, 1)  # As the pipeline's last block does.
        VideoProcessor(do_normalize=False).postprocess_video(pixels, output_type="pt")

    return {"denoising": _peak(denoise), "decoding": _peak(decode)}


def plan(scratch: Path, gpu_memory: str) -> Any:
    """What `diffusionctl plan` says of the example's spec."""
    sparse.write_minimax_h3(scratch)
    options = ["-f", str(EXAMPLE), f"--model={scratch}", f"--gpu-memory={gpu_memory}", "-o", "json"]
    return json.loads(subprocess.run([BIN / "diffusionctl", "plan", *options], stdout=subprocess.PIPE).stdout)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu-memory", default="24Gi")
    parser.add_argument("--frames", type=int, help="17n + 5, up to 345. Default: the example's limit.")
    arguments = parser.parse_args()
    frames = arguments.frames or yaml.safe_load(EXAMPLE.read_text())["spec"]["serving"]["limits"]["maxFrames"]
    with tempfile.TemporaryDirectory() as scratch:
        report = plan(Path(scratch), arguments.gpu_memory)
    if report["error"]:
        sys.exit(f"A worker would not start: {report['error']['message']}")
    peaks = activations(frames)
    least = report["deviceBytes"] + max(peaks.values()) + CONTEXT_BYTES
    figures = {
        "weights": sum(part["weightBytes"] for part in report["components"]),
        "pinned on the host": report["hostBytes"],
        "weights on the device": report["deviceBytes"],
        **{f"{stage} {frames} frames of {_WIDTH}x{_HEIGHT}": size for stage, size in peaks.items()},
        "the least GPU, with its context": least,
    }
    print(*(f"{name:40}{as_size(size):>12}" for name, size in figures.items()), sep="\n")
    if not report["recommendation"]["fits"] or least > quantity(arguments.gpu_memory):
        sys.exit(f"It does not fit a GPU of {arguments.gpu_memory}.")


if __name__ == "__main__":
    main()
