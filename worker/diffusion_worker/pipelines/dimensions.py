"""Reads a pipeline's sizes, frames and classes from its attributes and configs. It needs no weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from diffusion_worker.media.values import Size
from diffusion_worker.pipelines.facts.pipeline_classes import CUT_TO_LENGTH

_TOKEN_PADDING = 32


@dataclass(frozen=True)
class Dimensions:
    """What a pipeline's configs allow. Pipelines name these differently, so most have several names."""

    pipeline: Any
    dits: Sequence[Any]

    @cached_property
    def size_step(self) -> int:
        """The side of one patch, in pixels. A width or height must be a multiple of at least this."""
        names = ("patch_size", "spatial_patch_size", "all_patch_size")
        patches = [_first(dit.config, *names, otherwise=1) for dit in self.dits]
        patch = max((p[-1] if isinstance(p, list | tuple) else p for p in patches), default=1)
        processor = getattr(_first(self.pipeline, "image_processor", "video_processor"), "config", None)
        return int(max(self.latent_scale * patch, _first(processor, "vae_scale_factor", otherwise=1)))

    @cached_property
    def latent_scale(self) -> int:
        """How many times the pipeline assumes that its VAE enlarges each side."""
        names = ("vae_scale_factor_spatial", "vae_spatial_compression_ratio", "vae_spatial_scale_factor")
        scale = _first(self.pipeline, *names, "vae_scale_factor", "movq_scale_factor", otherwise=1)
        # The modular Z-Image has both, and counts the DiT's patch in the first.
        return int(min(scale, _first(self.pipeline, "vae_scale_factor", otherwise=scale)))

    @cached_property
    def vae_scale(self) -> int | None:
        """How many times the VAE itself enlarges each side, if it shows that."""
        vae = getattr(self.pipeline, "vae", None)
        if ratio := getattr(vae, "spatial_compression_ratio", None):
            return int(ratio)
        stages = getattr(vae, "config", {}).get("block_out_channels")
        return 1 << (len(stages) - 1) if stages else None

    @cached_property
    def frame_step(self) -> int:
        names = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")
        return int(_first(self.pipeline, *names, otherwise=1))

    @cached_property
    def sample_rate(self) -> int:
        """How many samples make a second of the pipeline's sound."""
        decoders = (
            getattr(self.pipeline, name, None) for name in ("vocoder", "sound_tokenizer", "audio_vae")
        )
        owners = (self.pipeline, *(getattr(decoder, "config", None) for decoder in decoders))
        names = ("audio_sample_rate", "output_sampling_rate", "sampling_rate")
        return int(next(rate for owner in owners if (rate := _first(owner, *names))))

    @cached_property
    def default_side(self) -> int | None:
        """The side that the pipeline asks its DiT for, in pixels, if a call gives no size."""
        side = _first(self.pipeline, "default_sample_size")
        return side * self.latent_scale if self.dits and isinstance(side, int) else None

    @cached_property
    def trained_size(self) -> Size | None:
        """The size that the first DiT's config gives. Learned position embeddings allow no other."""
        sides = [self._of_first_dit(name, "sample_size") for name in ("sample_width", "sample_height")]
        known = all(type(side) is int for side in sides)
        return Size(*(side * self.latent_scale for side in sides)) if known else None

    @cached_property
    def trained_frames(self) -> int | None:
        frames: int | None = self._of_first_dit("sample_frames", "video_length")
        return frames

    @cached_property
    def trained_tokens(self) -> int | None:
        """The length of text that the first DiT's position embeddings were made for."""
        tokens: int | None = self._of_first_dit("max_text_seq_length")
        return tokens

    @cached_property
    def stages(self) -> int:
        """At how many sizes in turn the scheduler denoises."""
        scheduler = getattr(self.pipeline, "scheduler", None)
        return int(_first(getattr(scheduler, "config", None), "stages", otherwise=1))

    @cached_property
    def classes(self) -> int:
        """How many classes a class-conditional model has."""
        counts = (_first(dit.config, "num_embeds_ada_norm", "num_class_embeds") for dit in self.dits)
        return int(max(filter(None, counts), default=0))

    @cached_property
    def largest_side(self) -> int | None:
        """The longest side, in pixels, that the DiTs' tables of positions reach."""
        tables = self._rotary_table_lengths()
        patches = min(tables[1:]) if tables else self._position_table_side() or self._shared_table_length()
        return patches * self.size_step if patches else self._visual_table_side()

    @cached_property
    def frame_rate(self) -> float | None:
        """The frame rate of a pipeline that has only one."""
        rate = _first(self.pipeline, "fps")
        return rate if isinstance(rate, int | float) else None

    @cached_property
    def min_frames(self) -> int:
        """The shortest video that the pipeline says it makes."""
        seconds = _first(self.pipeline, "min_duration", otherwise=0)
        return max(1, math.ceil(seconds * (self.frame_rate or 0)))

    @cached_property
    def most_frames(self) -> int | None:
        """The longest video that the pipeline allows, or that the DiTs' tables of positions reach."""
        if self.frame_rate and (seconds := _first(self.pipeline, "max_duration")):
            most = int(seconds * self.frame_rate)
            if type(self.pipeline).__name__ in CUT_TO_LENGTH:
                return most
            # It rounds a length up to whole chunks of the VAE, and the limit is for that length.
            chunk = _first(self.pipeline, "vae_frames_per_chunk", otherwise=1)
            return most - int((most - _first(self.pipeline, "vae_latents_per_chunk", otherwise=0)) % chunk)
        if length := self._shared_table_length():
            return (length - 1) * self.frame_step + 1
        motion = getattr(getattr(self.pipeline, "motion_adapter", None), "config", {})
        return self.fixed_frames or motion.get("motion_max_seq_length")

    @cached_property
    def fixed_frames(self) -> int | None:
        """The only length, besides one frame, of a model that adds its whole table of positions: Latte."""
        lengths = (dit.config.get("video_length") for dit in self.dits if hasattr(dit, "temp_pos_embed"))
        return next(lengths, None)

    @cached_property
    def max_tokens(self) -> int | None:
        """The longest text that the DiTs' tables of positions reach."""
        tables = self._rotary_table_lengths()
        return tables[0] - _TOKEN_PADDING if tables and tables[0] > _TOKEN_PADDING else None

    def _of_first_dit(self, *names: str) -> Any:
        return _first(self.dits[0].config, *names) if self.dits else None

    def _rotary_table_lengths(self) -> Sequence[int] | None:
        """The lengths of the rotary tables that some models index: for text, rows and columns.

        On a GPU, an index past the end is a failed assertion, after which the process cannot use the device.
        """
        return next(filter(None, (dit.config.get("axes_lens") for dit in self.dits)), None)

    def _shared_table_length(self) -> int | None:
        """The length of the rotary table that Wan and its relatives use for frames, rows and columns."""
        return min(filter(None, (dit.config.get("rope_max_seq_len") for dit in self.dits)), default=None)

    def _visual_table_side(self) -> int | None:
        """The side, in pixels, that Kandinsky S2V's rotary tables for rows and columns reach."""
        rope = getattr(self.dits[0], "visual_rope_embeddings", None) if self.dits else None
        if not (tables := getattr(rope, "args", None)) or not self.vae_scale:
            return None
        return min(map(len, tables[1:])) * int(self._of_first_dit("patch_size")[-1]) * self.vae_scale

    def _position_table_side(self) -> int | None:
        """The side of a square table of positions that images are cropped from, if a DiT has one."""
        parts = (part for dit in self.dits for part in dit.children())
        holders = (part for part in parts if getattr(part, "pos_embed_max_size", None))
        # pos_embed_max_size counts the table's side in some models, and its area in others.
        tables = (table for part in holders if (table := getattr(part, "pos_embed", None)) is not None)
        return min((math.isqrt(math.prod(table.shape[:-1])) for table in tables), default=None)


def _first(owner: object, *names: str, otherwise: Any = None) -> Any:
    """The first of these attributes that the owner has with a true value."""
    return next((value for name in names if (value := getattr(owner, name, None))), otherwise)
