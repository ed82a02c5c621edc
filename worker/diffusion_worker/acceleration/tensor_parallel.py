"""parallel.tensorParallelSize: splits a DiT's layers over the ranks of a rank group."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.compat import diffusers_compat
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.host.host_memory import return_freed_memory


def shard(name: str, model: Any, parallel_state: ParallelState) -> None:
    """Keep only this rank's slice of each layer that the model's own tensor-parallel plan names.

    diffusers' `enable_parallelism` would put every slice on the device. These stay plain tensors on the
    host, so they stream, quantise and compile like any others. On a meta model, this gives their sizes.
    """
    if parallel_state.layout.tensor == 1:
        return
    kind, size = type(model).__name__, parallel_state.layout.tensor
    plan = diffusers_compat.tensor_parallel_plan(model)
    try:
        if not plan:
            raise ValueError("diffusers has no tensor-parallel plan for it.")
        if (heads := model.config.get("num_attention_heads", size)) % size:
            raise ValueError(f"its {heads} attention heads need a tensorParallelSize that divides them.")
        specs = diffusers_compat.shard_specs(model, plan, size)
    except ValueError as error:
        message = f"{name} ({kind}) cannot be split over {size} ranks: {error}"
        raise Failure(Reason.PARALLELISM_UNSUPPORTED, message, name) from None
    for key, spec in specs.items():
        path, _, attribute = key.rpartition(".")
        layer = model.get_submodule(path)
        weight = getattr(layer, attribute)
        if spec.dim is None:  # The ranks' outputs are summed, so only one rank keeps this bias.
            kept = weight.clone() if parallel_state.tensor_rank == 0 else torch.zeros_like(weight)
        else:  # A fused layer is several projections side by side, and each is split.
            parts = weight.split(spec.block_sizes, spec.dim)
            kept = torch.cat(
                [part.chunk(size, spec.dim)[parallel_state.tensor_rank] for part in parts], spec.dim
            )
        setattr(layer, attribute, nn.Parameter(kept, requires_grad=False))
        if spec.dim == 1:
            layer.register_forward_pre_hook(partial(_own_features, kept.shape[1], parallel_state.tensor_rank))
            layer.register_forward_hook(partial(_summed, parallel_state.tensor_group))
    return_freed_memory()


def _own_features(width: int, index: int, layer: nn.Module, inputs: tuple[torch.Tensor]) -> torch.Tensor:
    """Give a layer that is split by input features only this rank's share of its input.

    Most such layers follow a split layer, and already get just that share. The others get all the features.
    """
    return inputs[0] if inputs[0].shape[-1] == width else inputs[0].narrow(-1, index * width, width)


def _summed(group: Any, layer: nn.Module, inputs: object, output: torch.Tensor) -> torch.Tensor:
    output = output.contiguous()
    dist.all_reduce(output, group=group)
    return output
