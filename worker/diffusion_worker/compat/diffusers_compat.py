"""The private and undocumented names of diffusers that the worker uses.

Those that only one feature needs are imported inside its functions. So if diffusers moves one of them, a
worker that does not use that feature still starts.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from diffusers.models.model_loading_utils import _fetch_remapped_cls_from_config
from diffusers.models.modeling_utils import LegacyModelMixin
from diffusers.pipelines.pipeline_loading_utils import simple_get_class_obj
from torch import nn

# The attribute in which a model or a scheduler keeps its config.
CONFIG_ATTRIBUTE = "_internal_dict"
# The attribute in which a model's class keeps its context-parallel plan.
CONTEXT_PLAN_ATTRIBUTE = "_cp_plan"
# The method of Qwen-Image's pipelines whose first result is a prompt's embeddings, at their full length.
QWEN_EMBED_METHOD = "_get_qwen_prompt_embeds"
# The names of the method that encodes a prompt. InstructPix2Pix has only the second.
ENCODE_PROMPT_METHODS = ("encode_prompt", "_encode_prompt")
# The method with which SDXL's inpainting pipelines turn an image into scaled latents.
ENCODE_IMAGE_METHOD = "_encode_vae_image"
# The method with which PixArt, Sana, DeepFloyd IF and others take URLs and markup out of one prompt.
CLEAN_CAPTION_METHOD = "_clean_caption"
# The function in Echo's `encoders` that turns a waveform into latents.
ECHO_AUDIO_FUNCTION = "_encode_audio"


class InitArguments(NamedTuple):
    """What a pipeline's constructor takes."""

    components: set[str]
    optional_components: set[str]  # Those of the components that may be None.
    settings: set[str]


def init_arguments(pipeline_class: Any) -> InitArguments:
    components, settings = pipeline_class._get_signature_keys(pipeline_class)
    return InitArguments(set(components), set(pipeline_class._optional_components), set(settings))


def import_class(package: str, name: str) -> object:
    """What an entry of model_index.json names."""
    return simple_get_class_obj(package, name)


def concrete_class(model_class: type, config: Mapping[str, Any]) -> Any:
    """The class that `from_pretrained` builds. An old class such as Transformer2DModel stands for several."""
    if issubclass(model_class, LegacyModelMixin):
        return _fetch_remapped_cls_from_config(config, model_class)
    return model_class


def current_names(model: Any, keys: Collection[str]) -> dict[str, str]:
    """For each key of a checkpoint, the model's name for that tensor. Old checkpoints use other names."""
    keys_by_name = {key: key for key in keys}
    model._fix_state_dict_keys_on_load(keys_by_name)
    return {key: name for name, key in keys_by_name.items()}


def float32_modules(model: Any) -> set[str]:
    """The names of the submodules that a model or its class keeps in float32."""
    listed = model._keep_in_fp32_modules or ()
    return {listed} if isinstance(listed, str) else set(listed)


# Modular pipelines


def declared_workflows(blocks: Any) -> Mapping[str, Any]:
    """For each workflow, the inputs that select it: one dict, or a tuple of alternatives."""
    return blocks._workflow_map or {}


def live_blocks(pipeline: Any) -> Any:
    """The blocks that the pipeline runs. Its `blocks` is a copy of them."""
    return pipeline._blocks


def walk_blocks(block: Any) -> Iterator[Any]:
    """The block and all blocks within it."""
    yield block
    for inner in block.sub_blocks.values():
        yield from walk_blocks(inner)


def modular_class_name(model_name: str | None, index: Mapping[str, Any]) -> str | None:
    """The pipeline class that diffusers gives the blocks of this model."""
    from diffusers.modular_pipelines.modular_pipeline import MODULAR_PIPELINE_MAPPING

    return MODULAR_PIPELINE_MAPPING[model_name](index) if model_name in MODULAR_PIPELINE_MAPPING else None


# Single files


def single_file_converter(model_class: type) -> Callable[..., Mapping[str, torch.Tensor]] | None:
    """What `from_single_file` converts this class's checkpoints with. It takes `checkpoint` and `config`."""
    from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

    known: Mapping[str, Any] = SINGLE_FILE_LOADABLE_CLASSES
    names = (kind.__name__ for kind in model_class.__mro__)
    return next((known[name]["checkpoint_mapping_fn"] for name in names if name in known), None)


def lora_names_converter(model_class: type) -> Callable[..., Mapping[str, torch.Tensor]] | None:
    """The checkpoint converter for the names that this class's LoRAs have, which may be its ancestor's."""
    import diffusers

    ancestors = {
        "HeliosTransformer3DModel": "WanTransformer3DModel",
        "HunyuanVideoFramepackTransformer3DModel": "HunyuanVideoTransformer3DModel",
    }
    ancestor = ancestors.get(model_class.__name__)
    return single_file_converter(getattr(diffusers, ancestor) if ancestor else model_class)


def convert_open_clip(
    model: nn.Module, prefix: str, checkpoint: Mapping[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    from diffusers.loaders.single_file_utils import convert_open_clip_checkpoint

    return dict(convert_open_clip_checkpoint(model, checkpoint, prefix))


def gguf_dequantizers() -> Mapping[Any, Callable[[torch.Tensor, int, int], torch.Tensor]]:
    """For each GGUF type, a function of its blocks, the values in a block and the bytes in a block."""
    from diffusers.quantizers.gguf.utils import dequantize_functions

    return dict(dequantize_functions)


# Attention backends


def check_attention_requirements(backend: str) -> None:
    """Raises RuntimeError or ValueError if the backend's package is missing or too old."""
    from diffusers.models.attention_dispatch import (
        AttentionBackendName,
        _check_attention_backend_requirements,
    )

    _check_attention_backend_requirements(AttentionBackendName(backend))


def wrap_attention_backend(backend: str, wrapper: Callable[[Any], Any]) -> None:
    """Replace the function of a backend, which diffusers calls with keyword arguments alone."""
    from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry

    functions, name = _AttentionBackendRegistry._backends, AttentionBackendName(backend)
    functions[name] = wrapper(functions[name])


def has_attention_backends(model: nn.Module) -> bool:
    """Whether `set_attention_backend` changes anything in this model."""
    processors = (getattr(module, "processor", None) for module in model.modules())
    return any(hasattr(processor, "_attention_backend") for processor in processors)


def has_native_attention(model: nn.Module) -> bool:
    """Whether no other backend has been set for this model."""
    processors = (getattr(module, "processor", None) for module in model.modules())
    return all(getattr(processor, "_attention_backend", None) in (None, "native") for processor in processors)


# Tensor parallelism


def tensor_parallel_plan(model: Any) -> Any:
    """How the model's class says that its layers are to be split, or None."""
    return getattr(model, "_tp_plan", None)


def shard_specs(model: Any, plan: Any, size: int) -> Mapping[str, Any]:
    """For each parameter that the plan splits, its `dim` and `block_sizes`. Raises ValueError."""
    from diffusers.hooks.tensor_parallel import resolve_tp_shard_specs

    specs: Mapping[str, Any] = resolve_tp_shard_specs(model, plan, size)
    return specs


# Context parallelism


def context_parallel_plan(model: Any) -> Any:
    """How a model's class says that its tokens are to be split, or None. `context_plans.py` repairs it."""
    return getattr(model, CONTEXT_PLAN_ATTRIBUTE, None)


# Step caches


def cacheable_blocks(dit: nn.Module) -> list[nn.Module]:
    """The blocks that diffusers' caches put their hooks on."""
    from diffusers.hooks._common import _ALL_TRANSFORMER_BLOCK_IDENTIFIERS

    stacks = [child for name, child in dit.named_children() if name in _ALL_TRANSFORMER_BLOCK_IDENTIFIERS]
    return [block for stack in stacks if isinstance(stack, nn.ModuleList) for block in stack]


def knows_block(block_class: type) -> bool:
    """Whether diffusers' caches know the inputs and outputs of such a block."""
    from diffusers.hooks._helpers import TransformerBlockRegistry

    try:
        TransformerBlockRegistry.get(block_class)
    except ValueError:
        return False
    return True


def set_cache_context(dit: nn.Module, name: str) -> None:
    """Choose which of a cache's states the next call of the DiT uses."""
    from diffusers.hooks.hooks import CacheContext, _set_cache_context

    _set_cache_context(dit, CacheContext(name))


@contextmanager
def using_cache_state(manager: Any, name: str, states: dict[str, Any]) -> Iterator[None]:
    """Let a cache's state manager work on the state of this name in `states`, and not on its own."""
    from diffusers.hooks.hooks import CacheContext

    own = manager._context, manager._state_cache
    manager._context, manager._state_cache = CacheContext(name), states
    try:
        yield
    finally:
        manager._context, manager._state_cache = own


def cache_states(manager: Any) -> dict[str, Any]:
    """A state manager's states, by the name of their context."""
    states: dict[str, Any] = manager._state_cache
    return states


def only_hook(block: Any) -> Any:
    (hook,) = block._diffusers_hook.hooks.values()
    return hook


def decide_for_first_block(hook: Any, change: Callable[[torch.Tensor, torch.Tensor], float | None]) -> None:
    """Let `change` say how much the first block's residual differs from the kept one. None leaves it open."""
    own = hook._should_compute_remaining_blocks

    def should_compute(residual: torch.Tensor) -> Any:
        kept = hook.state_manager.get_state().head_block_residual
        found = None if kept is None else change(residual, kept)
        return own(residual) if found is None else found > hook.threshold

    hook._should_compute_remaining_blocks = should_compute


def flux_mag_ratios() -> torch.Tensor:
    from diffusers.hooks.mag_cache import FLUX_MAG_RATIOS

    ratios: torch.Tensor = FLUX_MAG_RATIOS
    return ratios


def resample_mag_ratios(ratios: torch.Tensor, steps: int) -> torch.Tensor:
    from diffusers.hooks.mag_cache import nearest_interp

    resampled: torch.Tensor = nearest_interp(ratios, steps)
    return resampled
