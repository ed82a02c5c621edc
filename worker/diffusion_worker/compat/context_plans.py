"""The models' own context-parallel plans, with repairs of their faults.

A plan says which inputs and outputs of a model's modules are split along their tokens, and which are
gathered. To repair one, write a function that changes its `Plan`, and list it in `_REPAIRS`.
"""

import importlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NamedTuple

import diffusers
import torch
from torch import nn
from torch.nn import functional

from diffusion_worker.compat import diffusers_compat

Keywords = dict[str, Any]


class Split(NamedTuple):
    """How a tensor is split. One that has another number of dimensions than `ndim` has no tokens."""

    dim: int
    ndim: int | None = None
    may_broadcast: bool = False  # If it has one entry along `dim`, that stands for all tokens.


@dataclass
class Plan:
    """One model's plan. The keys are paths of modules, in which `*` stands for all entries of a list."""

    inputs: dict[str, dict[str, Split]] = field(default_factory=dict)
    outputs: dict[str, dict[int, Split]] = field(default_factory=dict)
    gathers: dict[str, int] = field(default_factory=dict)  # The dimension of the output's tokens.
    # The attention modules whose keys are split. Every other one has all of its keys on each rank.
    attention: tuple[str, ...] = ("*",)
    # If a call has one of these arguments, it cannot be split, for the reason that follows.
    obstacles: dict[str, str] = field(default_factory=dict)
    # Gives a call's keywords enough tokens for a number of ranks, with no change to its output.
    lengthened: Callable[[Keywords, int], Keywords] = lambda keywords, _: keywords

    def attention_in(self, model: nn.Module) -> Iterator[nn.Module]:
        for path, module in model.named_modules():
            if hasattr(module, "processor") and any(fnmatchcase(path, each) for each in self.attention):
                yield module


def plan_for(model: nn.Module) -> Plan:
    """Raises ValueError if the model cannot be split."""
    if not (own := diffusers_compat.context_parallel_plan(model)):
        raise ValueError(
            f"diffusers has no context-parallel plan for it. It has one for {', '.join(planned_models())}."
        )
    plan = _read(own)
    if repair := _REPAIRS.get(type(model).__name__):
        repair(plan, model)
    return plan


def planned_models() -> list[str]:
    """The names of the classes that have a plan. Reading the source spares importing every model."""
    package, names = diffusers.models.transformers, set[str]()
    for path in Path(package.__path__[0]).glob("*.py"):
        if diffusers_compat.CONTEXT_PLAN_ATTRIBUTE in path.read_text(encoding="utf-8"):
            defined = vars(importlib.import_module(f"{package.__name__}.{path.stem}")).values()
            kinds = (each for each in defined if isinstance(each, type))
            names.update(kind.__name__ for kind in kinds if diffusers_compat.context_parallel_plan(kind))
    return sorted(names)


def _read(own: Mapping[str, Any]) -> Plan:
    plan = Plan()
    for path, entries in own.items():
        if not isinstance(entries, dict):
            plan.gathers[path] = entries.gather_dim
            continue
        for key, entry in entries.items():
            table: dict[str, Any] = plan.outputs if entry.split_output else plan.inputs
            table.setdefault(path, {})[key] = Split(entry.split_dim, entry.expected_dims)
    return plan


_TOKENS = Split(1, 3)
_TIMESTEPS = Split(1, 2, may_broadcast=True)


def _controlnet(plan: Plan, model: Any) -> None:
    """A ControlNet's residuals are added to the split tokens, and the plan leaves them whole."""
    names = "controlnet_block_samples", "controlnet_single_block_samples"
    plan.inputs.setdefault("", {}).update(dict.fromkeys(names, _TOKENS))


def _qwen_image(plan: Plan, model: Any) -> None:
    """Its prompts are not padded, and the usual negative one has fewer tokens than a large pod has ranks."""

    def lengthened(keywords: Keywords, size: int) -> Keywords:
        text, mask = keywords.get("encoder_hidden_states"), keywords.get("encoder_hidden_states_mask")
        if text is None or (missing := size - text.shape[1]) <= 0:
            return keywords
        if mask is None:
            if not diffusers_compat.has_native_attention(model):  # Some other backends take no mask.
                return keywords
            mask = text.new_ones(text.shape[:2], dtype=torch.bool)
        return keywords | {
            "encoder_hidden_states": functional.pad(text, (0, 0, 0, missing)),
            "encoder_hidden_states_mask": functional.pad(mask, (0, missing)),
        }

    _controlnet(plan, model)
    plan.lengthened = lengthened


def _flux2(plan: Plan, model: Any) -> None:
    """With a KV cache, the attention ignores the other ranks' tokens."""
    plan.obstacles["kv_cache_mode"] = "the model keeps a KV cache of its reference images"


def _timesteps(plan: Plan, model: Any) -> None:
    """With an image to start from, each token has a timestep of its own, and the plan leaves them whole."""
    plan.inputs.setdefault("", {})["timestep"] = _TIMESTEPS


def _ltx(plan: Plan, model: Any) -> None:
    """The plan splits the prompt, but its mask has a row for each head, which the attention cannot split.

    So each rank keeps the whole prompt, as in Wan. That also spares the cross-attention its collectives.
    """
    _timesteps(plan, model)
    del plan.inputs[""]["encoder_hidden_states"], plan.inputs[""]["encoder_attention_mask"]
    plan.attention = ("*.attn1",)


def _ltx2(plan: Plan, model: Any) -> None:
    """It has LTX's plan, which knows nothing of sound. Each rank keeps all of the sound's few tokens."""
    _ltx(plan, model)
    plan.attention += ("*.video_to_audio_attn",)
    plan.inputs[""]["video_keyframes_mask"] = _TOKENS
    for path in ("rope", "cross_attn_rope"):  # Their outputs may have a dimension for the heads.
        plan.outputs[path] = dict.fromkeys((0, 1), Split(-2))
    plan.obstacles["video_self_attention_mask"] = "its conditions mask the attention between tokens"


def _helios(plan: Plan, model: Any) -> None:
    """The plan gathers in exactly 40 blocks, however many the model has."""
    if model.config.is_amplify_history:
        raise ValueError("with is_amplify_history, its attention would take the wrong tokens for history.")
    plan.gathers = {f"blocks.*.{name}": 1 for name in ("attn1", "attn2", "ffn")}


def _minimax(plan: Plan, model: Any) -> None:
    """The prompt is refined before the split, so that attention needs no collectives."""
    plan.attention = ("transformer_blocks.*",)


_REPAIRS: dict[str, Callable[[Plan, Any], None]] = {
    "ChronoEditTransformer3DModel": _timesteps,
    "Flux2Transformer2DModel": _flux2,
    "FluxTransformer2DModel": _controlnet,
    "HeliosTransformer3DModel": _helios,
    "LTX2VideoTransformer3DModel": _ltx2,
    "LTXVideoTransformer3DModel": _ltx,
    "MiniMaxH3ImageTransformer2DModel": _minimax,
    "MiniMaxH3Transformer3DModel": _minimax,
    "QwenImageTransformer2DModel": _qwen_image,
}
