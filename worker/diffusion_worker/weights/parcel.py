"""A parcel: tensors laid out in one aligned byte range, whatever their dtypes, so one copy moves them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

ALIGNMENT = 256  # What cudaMalloc gives, and so what kernels may assume.

Builder = Callable[[torch.Tensor], torch.Tensor]


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def stored_bytes(tensor: torch.Tensor) -> int:
    """The bytes behind a tensor. A quantised one holds them in inner tensors."""
    if is_traceable_wrapper_subclass(tensor):
        return sum(stored_bytes(getattr(tensor, name)) for name in tensor.__tensor_flatten__()[0])
    return tensor.numel() * tensor.element_size()


def can_pack(tensor: torch.Tensor) -> bool:
    return type(tensor) in (torch.Tensor, torch.nn.Parameter) or is_traceable_wrapper_subclass(tensor)


@dataclass(frozen=True)
class _Piece:
    offset: int
    content: torch.Tensor  # Flat bytes.


class Parcel:
    """Its bytes are in `pinned` chunks; or, until then, wherever the loader left the tensors."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.size = 0
        self.weight_bytes = sum(map(stored_bytes, tensors))
        self.pinned: list[torch.Tensor] = []
        self._pieces: list[_Piece] = []
        self._builders = [self._add(tensor) for tensor in tensors]

    def _add(self, tensor: torch.Tensor) -> Builder:
        """Reserve room for a tensor. The builder must not hold on to the tensor itself."""
        shape, dtype = tensor.shape, tensor.dtype
        if is_traceable_wrapper_subclass(tensor):
            (names, context), rebuild, stride = (
                tensor.__tensor_flatten__(),
                tensor.__tensor_unflatten__,
                tensor.stride(),
            )
            inner = {name: self._add(getattr(tensor, name)) for name in names}
            return lambda memory: rebuild(
                {k: build(memory) for k, build in inner.items()}, context, shape, stride
            )
        start, end = self.size, self.size + stored_bytes(tensor)
        self._pieces.append(_Piece(start, tensor.detach().contiguous().view(-1).view(torch.uint8)))
        self.size = aligned(end)
        return lambda memory: memory[start:end].view(dtype).view(shape)

    def views(self, memory: torch.Tensor) -> list[torch.Tensor]:
        """The tensors, as views of bytes that hold or will hold this parcel."""
        return [build(memory) for build in self._builders]

    def fill(self, target: torch.Tensor, start: int = 0) -> None:
        """Write the bytes from `start` on into `target`, as many as fit."""
        end = start + len(target)
        for piece in self._pieces:
            low, high = max(start, piece.offset), min(end, piece.offset + len(piece.content))
            if low < high:
                target[low - start : high - start].copy_(
                    piece.content[low - piece.offset : high - piece.offset]
                )

    def move_to(self, chunks: list[torch.Tensor]) -> None:
        """Copy the bytes into pinned chunks, and let go of where they were."""
        start = 0
        for chunk in chunks:
            self.fill(chunk, start)
            start += len(chunk)
        self.pinned, self._pieces = chunks, []

    def drop(self) -> None:
        self.pinned, self._pieces = [], []
