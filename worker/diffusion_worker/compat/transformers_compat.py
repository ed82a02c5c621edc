"""The private and undocumented names of transformers that the worker uses. Every start needs them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import torch
from transformers import conversion_mapping, core_model_loading

# What a tokenizer's `__call__` passes its texts to. Unlike `__call__`, it can be wrapped on one object.
ENCODE_METHOD = "_encode_plus"


class RenamedKey(NamedTuple):
    """Where a library's loader puts one tensor of a checkpoint."""

    name: str  # The model's name for the tensor.
    converted: bool = False  # The loader also changes the values, for example by fusing several tensors.


def rename_keys(
    model: Any, state: Mapping[str, torch.Tensor], keys: Collection[str]
) -> dict[str, RenamedKey]:
    mapping = conversion_mapping.get_model_conversion_mapping(model)
    renamings = [step for step in mapping if isinstance(step, core_model_loading.WeightRenaming)]
    converters = [step for step in mapping if isinstance(step, core_model_loading.WeightConverter)]
    renamed = {}
    # Some renamings keep state, so the keys must come in the order that transformers uses.
    for key in sorted(keys, key=core_model_loading.dot_natural_key):
        name, converter = core_model_loading.rename_source_key(
            key, renamings, converters, model.base_model_prefix, state
        )
        already_right = name not in state and key in state
        renamed[key] = RenamedKey(key) if already_right else RenamedKey(name, converter is not None)
    return renamed


def attention_names(config: Any) -> list[str]:
    """The attention implementations that a config and those within it ask for."""
    inner = (getattr(config, key, None) for key in getattr(config, "sub_configs", ()))
    own = getattr(config, "_attn_implementation", None)
    return [*([str(own)] if own else []), *(name for part in inner for name in attention_names(part))]


def float32_modules(model_class: Any) -> set[str]:
    """The names of the submodules that the class keeps in float32 under at least one narrower dtype."""
    return {*(model_class._keep_in_fp32_modules or ()), *(model_class._keep_in_fp32_modules_strict or ())}


def float32_globs(model: Any, dtype: torch.dtype) -> list[str]:
    """Patterns of the names that stay in float32 when the model is loaded in this dtype."""
    return list(model._get_dtype_plan(dtype))


def may_lack_tensors(model: object) -> bool:
    """Whether the model's class names tensors that a checkpoint need not have."""
    return bool(getattr(model, "_keys_to_ignore_on_load_missing", None))


def truncation_limit(options: Mapping[str, Any]) -> int | None:
    """How many tokens a call of `ENCODE_METHOD` with these keyword arguments keeps, if not all."""
    truncates = options.get("truncation_strategy", "do_not_truncate") != "do_not_truncate"
    return options.get("max_length") if truncates else None


def count_tokens(encode: Callable[..., Any], text: str, options: Mapping[str, Any]) -> int:
    """How many tokens such a call would make of one text, with no limit and no padding."""
    special = options.get("add_special_tokens", True)
    return len(encode(text=text, add_special_tokens=special, verbose=False)["input_ids"])
