"""diffusers' context parallelism on one process group: its sharders and its Ulysses attention.

`enable_parallelism` is not called. It makes process groups of its own, needs a GPU, and fixes the even or the
uneven mode for good. Its hooks would also lie inside those of a step cache, which so would see whole inputs
and split outputs.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
from diffusers import ContextParallelConfig, ParallelConfig
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.nn import functional

Attention = Callable[[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None], torch.Tensor]


class Ulysses:
    """Splits tokens over a group's ranks. For attention, they exchange a share of tokens for one of heads.

    `is_even` says that every rank has equally many tokens. Otherwise they first tell each other their counts.
    """

    def __init__(self, group: Any, device_type: str) -> None:
        self._group, self.size = group, group.size()
        self._mesh = DeviceMesh.from_group(group, device_type, mesh_dim_names=("ulysses",))
        self._configs = {is_even: self._config(is_even) for is_even in (True, False)}

    def _config(self, is_even: bool) -> Any:
        config = ContextParallelConfig(ulysses_degree=self.size, ulysses_anything=not is_even)
        config._ulysses_mesh = self._mesh
        return ParallelConfig(context_parallel_config=config)

    def shard(self, tensor: torch.Tensor, dim: int) -> torch.Tensor:
        from diffusers.hooks.context_parallel import PartitionAnythingSharder

        share: torch.Tensor = PartitionAnythingSharder.shard_anything(tensor, dim, self._mesh)
        return share

    def unshard(self, share: torch.Tensor, dim: int, is_even: bool) -> torch.Tensor:
        """Gloo cannot gather shares of several sizes, so they are padded meanwhile."""
        from diffusers.hooks.context_parallel import EquipartitionSharder
        from diffusers.models._modeling_parallel import gather_size_by_comm
        from diffusers.models.attention_dispatch import _wait_tensor

        sizes = (
            [share.shape[dim]] * self.size if is_even else gather_size_by_comm(share.shape[dim], self._group)
        )
        padded = _padded(share, dim, max(sizes)).movedim(dim, 0)
        shares = _wait_tensor(EquipartitionSharder.unshard(padded, 0, self._mesh)).chunk(self.size)
        return torch.cat([each[:size].movedim(0, dim) for each, size in zip(shares, sizes, strict=True)], dim)

    def attend(
        self,
        attention: Attention,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        mask: torch.Tensor | None,
        is_even: bool,
    ) -> torch.Tensor:
        """Run `attention` on all tokens of this rank's heads. Tensors are [batch, token, head, channel]."""
        from diffusers.models.attention_dispatch import _templated_context_parallel_attention

        if mask is not None:
            if mask.shape[1:] != (1, 1, key.shape[1]):
                raise NotImplementedError(f"An attention mask of shape {list(mask.shape)} cannot be split.")
            # The uneven mode would gather it with padding between the ranks' shares.
            mask = self.unshard(mask, 3, is_even)
        # The uneven mode pads heads too, but fails if a rank is left with none.
        heads = query.shape[2]
        output: torch.Tensor = _templated_context_parallel_attention(
            *(_padded(each, 2, heads + -heads % self.size) for each in (query, key, value)),
            forward_op=lambda _, query, key, value, *__, **___: attention(query, key, value, mask),
            backward_op=None,
            _parallel_config=self._configs[is_even],
        )
        return output[:, :, :heads]


def _padded(tensor: torch.Tensor, dim: int, length: int) -> torch.Tensor:
    missing = length - tensor.shape[dim]
    return functional.pad(tensor, (0, 0) * (tensor.ndim - 1 - dim) + (0, missing)) if missing else tensor


def modules_at(model: nn.Module, path: str) -> list[nn.Module]:
    """The modules that a path of a plan names."""
    from diffusers.hooks.context_parallel import _get_submodule_by_name

    found = _get_submodule_by_name(model, path)
    return found if isinstance(found, list) else [found]


def route_attention(processor: Any, dispatch: Callable[..., torch.Tensor] | None) -> bool:
    """Have a processor call `dispatch` in place of diffusers' `dispatch_attention_fn`, if it can.

    The function is replaced for all processors of that module. So `dispatch` gets a `parallel_config`, which
    is None for a call that must run as usual. With no `dispatch`, all of this processor's calls do.
    """
    names = vars(sys.modules[type(processor).__call__.__module__])
    if not hasattr(processor, "_parallel_config") or "dispatch_attention_fn" not in names:
        return False
    if dispatch:
        names["dispatch_attention_fn"] = dispatch
    if processor._parallel_config is not (marker := True if dispatch else None):
        processor._parallel_config = marker
    return True


def has_hooks(module: nn.Module) -> bool:
    """Whether something of diffusers, such as a guider, has put a hook on this module or on a part of it."""
    registries = (vars(each).get("_diffusers_hook") for each in (module, *module.children()))
    return any(registry.hooks for registry in registries if registry)
