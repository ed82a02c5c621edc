"""A component: one part of a pipeline that has weights, as inspection describes it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import nn

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.spec import ComponentOverride, Model, Role
from diffusion_worker.sources import weight_files
from diffusion_worker.weights.checkpoint import Checkpoint
from diffusion_worker.weights.libraries import Library
from diffusion_worker.weights.single_file.sampling_marks import Marks
from diffusion_worker.weights.weight_plan import HostWeightPlan

PROMPT_UPSAMPLER = "prompt_upsampler"  # A language model as large as a text encoder, so it moves as those do.


@dataclass(frozen=True)
class SavedModel:
    """One model's folder, with the library that reads it."""

    folder: Path
    library: Library
    checkpoint: Checkpoint

    def meta_model(self, component: str, dtype: torch.dtype) -> nn.Module:
        weight_files.read_json(self.folder / "config.json", component)  # This names an absent or damaged one.
        try:
            return self.library.meta_model(self.folder, dtype)
        except Failure as failure:
            raise Failure(failure.reason, f"{component}: {failure.message}", component) from None
        except Exception as error:
            kind = self.library.model_class.__name__
            message = f"{component}/config.json does not build a {kind}: {describe(error)}"
            raise Failure(Reason.LOAD_FAILED, message, component) from error


@dataclass(frozen=True)
class Component:
    """A part of a pipeline that has weights. It is one saved model, or several in a `container` class."""

    name: str
    role: Role
    saved: tuple[SavedModel, ...]
    container: type | None
    checkpoint: Checkpoint
    dtype: torch.dtype
    meta_model: nn.Module
    weight_plan: HostWeightPlan | None
    why_not_mapped: Failure | None  # Why it cannot read its weights straight from the checkpoint.
    pre_quantized: bool  # Its config names a quantiser.
    single_file: bool = False
    quantized_as: str | None = None  # "GGUF" or "fp8", if weights of its single file stay quantised.
    marks: Marks | None = None  # How a denoiser's single file says that it is sampled.

    @property
    def files(self) -> list[Path]:
        """Its configs and its weights."""
        return [*(model.folder / "config.json" for model in self.saved), *self.checkpoint.paths]


@dataclass(frozen=True)
class ComponentOptions:
    """How one component is to be loaded, resolved from `spec.model`. A dtype of None is the checkpoint's."""

    role: Role | None = None  # None leaves it to the component's name and class.
    dtype: torch.dtype | None = None
    vae_dtype: torch.dtype | None = None  # If it turns out to be a VAE, which model.dtype does not cover.
    variant: str | None = None

    @classmethod
    def resolve(cls, name: str, model: Model, auto: torch.dtype | None = None) -> Self:
        """If the spec leaves the dtype open, `auto` takes the place of the checkpoint's."""
        override = model.components.get(name, ComponentOverride())
        asked = override.dtype or model.dtype
        dtype = auto if asked == "auto" else getattr(torch, asked)
        return cls(override.role, dtype, dtype if override.dtype or asked == "auto" else None, model.variant)

    def role_and_dtype(self, name: str, kind: type) -> tuple[Role, torch.dtype | None]:
        role = self.role or role_of(name, kind.__name__)
        return role, self.vae_dtype if role == "vae" else self.dtype


def role_of(name: str, class_name: str) -> Role:
    def named(*words: str) -> bool:
        return name.startswith(words) or name.endswith(words)

    if named("text_encoder", PROMPT_UPSAMPLER):
        return "text_encoder"
    if named("image_encoder"):
        return "image_encoder"
    if named("vae", "movq", "vqgan", "diffusion_decoder") or class_name.startswith(
        ("Autoencoder", "VQModel")
    ):
        return "vae"
    denoiser = (
        any(word in class_name for word in ("Transformer", "UNet", "DiT")) and "Control" not in class_name
    )
    return "dit" if named("transformer", "unet") or denoiser else "other"
