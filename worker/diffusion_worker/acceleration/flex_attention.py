"""Bounds the memory of flex attention in models that are not compiled.

Some models, such as Wan-Animate-2, describe their attention with a BlockMask, which only flex attention
takes. Uncompiled, that holds every score in float32, which is hundreds of GiB for a video. So such a call
goes to the native kernel instead, with the mask of a few rows of queries at a time. Compiled blocks keep
the fused kernel.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch.nn.attention.flex_attention import BlockMask, create_mask
from torch.nn.functional import scaled_dot_product_attention

from diffusion_worker.compat import diffusers_compat

_MASK_ELEMENTS = 1 << 25


@cache
def install() -> None:
    """Change diffusers' flex backend, for the whole process."""
    diffusers_compat.wrap_attention_backend("flex", lambda own: partial(_attend, own))


def _attend(own: Callable[..., Any], **arguments: Any) -> Any:
    is_masked = isinstance(arguments.get("attn_mask"), BlockMask)
    if torch.compiler.is_compiling() or not is_masked or arguments.get("return_lse"):
        return own(**arguments)
    query, key, value = (arguments[name].transpose(1, 2) for name in ("query", "key", "value"))
    options = {"scale": arguments.get("scale"), "enable_gqa": arguments.get("enable_gqa", False)}
    return _in_rows(query, key, value, arguments["attn_mask"], **options).transpose(1, 2)


def _in_rows(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: BlockMask, **options: Any
) -> torch.Tensor:
    """The tensors are [batch, head, token, channel]."""
    batch, heads, keys = mask.shape[0], mask.shape[1], key.shape[2]
    rows = max(1, _MASK_ELEMENTS // (batch * heads * keys))
    output = query.new_empty(*query.shape[:-1], value.shape[-1])
    for top in range(0, query.shape[2], rows):
        part = query[:, :, top : top + rows]
        allowed = create_mask(_shifted(mask.mask_mod, top), batch, heads, part.shape[2], keys, query.device)
        output[:, :, top : top + rows] = scaled_dot_product_attention(part, key, value, allowed, **options)
    return output


def _shifted(mask_mod: Callable[..., torch.Tensor], top: int) -> Callable[..., torch.Tensor]:
    return lambda batch, head, row, column: mask_mod(batch, head, row + top, column)
