"""Saves a whole pipeline with a DiT of any size, and starts a rank on it in this process."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import diffusers
from accelerate import init_empty_weights

from benchmarks.models import Shape, filled
from benchmarks.sparse import TOY
from diffusion_api.spec import WorkerSpec
from diffusion_worker.config import WorkerConfig
from diffusion_worker.platforms.base import Platform
from diffusion_worker.rank.startup import RankWorker
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders

PIXELS_A_TOKEN = 8  # Along each side, in the toy model.


def save_flux(folder: Path, shape: Shape, seed: int = 0, vae: Any = None) -> Path:
    """The toy FluxPipeline, with a transformer of this shape in files of at most 2 GB, and perhaps a VAE."""
    pipeline = diffusers.FluxPipeline.from_pretrained(TOY, dtype=shape.dtype)
    pipeline.vae = vae.to(shape.dtype) if vae else pipeline.vae
    channels = 4 * pipeline.vae.config.latent_channels
    double = shape.blocks // 3
    with init_empty_weights(include_buffers=False):
        transformer = diffusers.FluxTransformer2DModel.from_config(
            pipeline.transformer.config,
            in_channels=channels,
            out_channels=channels,
            num_attention_heads=shape.heads,
            attention_head_dim=128,
            axes_dims_rope=(16, 56, 56),
            num_layers=double,
            num_single_layers=shape.blocks - double,
        )
    pipeline.transformer = filled(transformer, shape.dtype, seed=seed)
    pipeline.save_pretrained(folder, max_shard_size="2GB")
    return folder


def streaming_spec(folder: Path, accelerator: dict[str, Any], **serving: Any) -> WorkerSpec:
    fields = {"model": {"uri": f"file://{folder}"}, "accelerator": accelerator, "serving": serving}
    return WorkerSpec.model_validate(fields | {"offload": {"mode": "layer", "components": ["dit"]}})


@contextmanager
def started(
    spec: WorkerSpec, platform: Platform, notify: Callable[[Any], None] = lambda _: None
) -> Iterator[RankWorker]:
    with closing(RankWorker(WorkerConfig.resolve(spec), platform, notify)) as worker:
        worker.start(fetcher.fetch(spec.model, Folders(Path(), Path()), lambda _: None))
        yield worker
