"""Neighborhood attention for LTX-2.5's diffusion decoder, in memory that grows only as the video does.

Each token attends to a window around it, which is shifted inward at the edges. diffusers builds a mask over
all pairs of tokens for that, which takes hundreds of GiB at the model's own size. Its other way needs a
kernel from the Hub. Here a tile of queries attends to the box of keys that holds all of its windows.
"""

from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention

_TILE = 8  # Queries along each axis. A larger tile has fewer calls, and more scores that are masked out.


class _Axis(NamedTuple):
    """The tiles along one axis. The last one overlaps its neighbour, so that all have one size."""

    queries: list[slice]
    keys: list[slice]
    masks: torch.Tensor  # [tile, query, key]


def _axis(size: int, window: int, device: torch.device) -> _Axis:
    tile = min(_TILE, size)
    span = min(size, tile + window - 1)
    firsts = torch.arange(0, size, tile, device="cpu").clamp(max=size - tile)
    first_keys = (firsts - window // 2).clamp(0, size - span)
    starts = (firsts[:, None] + torch.arange(tile, device="cpu") - window // 2).clamp(0, size - window)
    offsets = (first_keys[:, None] + torch.arange(span, device="cpu"))[:, None] - starts[..., None]
    return _Axis(
        [slice(first, first + tile) for first in firsts.tolist()],
        [slice(first, first + span) for first in first_keys.tolist()],
        ((offsets >= 0) & (offsets < window)).to(device),
    )


def attend(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, window: Sequence[int]
) -> torch.Tensor:
    """All tensors are [batch, frame, row, column, head, channel]. The query has been scaled."""
    frames, rows, columns = (_axis(query.shape[1 + n], window[n], query.device) for n in range(3))
    made = torch.empty_like(value)
    for item, frame, row in product(range(len(query)), range(len(frames.keys)), range(len(rows.keys))):
        own, around = (
            (item, frames.queries[frame], rows.queries[row]),
            (item, frames.keys[frame], rows.keys[row]),
        )
        # A row of tiles is one batch. Kronecker's product joins the masks of the three axes.
        mask = torch.kron(torch.kron(frames.masks[frame], rows.masks[row])[None], columns.masks)
        tiles = scaled_dot_product_attention(
            _tiles(query[own], columns.queries),
            _tiles(key[around], columns.keys),
            _tiles(value[around], columns.keys),
            attn_mask=mask[:, None],
            scale=1.0,
        )
        for tile, place in zip(tiles, columns.queries, strict=True):
            target = made[own][:, :, place]
            target.copy_(tile.transpose(0, 1).reshape(target.shape))
    return made


def _tiles(strip: torch.Tensor, columns: list[slice]) -> torch.Tensor:
    """From [frame, row, column, head, channel] to [tile, head, token, channel]."""
    return torch.stack([strip[:, :, each] for each in columns]).flatten(1, 3).transpose(1, 2)


class Processor:
    """Takes the place of diffusers' attention processor, which keeps the decoder from building its mask."""

    def __call__(self, attention: Any, hidden_states: torch.Tensor, block_mask: None = None) -> Any:
        query, key, value = attention.project_qkv(hidden_states)
        return attention.to_out[0](attend(query, key, value, attention.kernel_size).flatten(-2))
