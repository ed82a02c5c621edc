"""Keeps the embeddings of recent prompts on the host, so that a repeat runs no text encoder."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from diffusion_worker.compat.torch_compat import tree_leaves, tree_map_only
from diffusion_worker.hooks import Method
from diffusion_worker.pipelines.prompts.prompt_truncation import Cut

MAX_BYTES = 128 * 2**20
_ENTRY_BYTES = 1024  # Roughly, what an entry costs beside its tensors and text.
_PLAIN = (str, int, float, bool, type(None), torch.device, torch.dtype)


@dataclass(frozen=True)
class _HostCopy:
    """A tensor's values on the host, and the device that it came from."""

    values: torch.Tensor
    device: torch.device


class _Entry(NamedTuple):
    """One cached result of `encode_prompt`."""

    output: Any  # With a `_HostCopy` in place of each tensor.
    size: int
    cuts: list[Cut]  # What the tokenizers cut short, which a hit must report again.


@dataclass
class EmbeddingsRoom:
    """The entries of all models of a rank, least recently used first. Only a turn's holder may use them."""

    entries: OrderedDict[tuple["Embeddings", Hashable], _Entry] = field(default_factory=OrderedDict)
    size: int = 0


class Embeddings:
    """One model's entries of a least-recently-used cache. All of its lanes share them."""

    def __init__(self, room: EmbeddingsRoom | None = None) -> None:
        self.hits, self._room = 0, room or EmbeddingsRoom()

    def get(self, key: Hashable) -> _Entry | None:
        if entry := self._room.entries.get((self, key)):
            self.hits += 1
            self._room.entries.move_to_end((self, key))
        return entry

    def keep(self, key: Hashable, output: Any, size: int, cuts: list[Cut]) -> None:
        room = self._room
        if size > MAX_BYTES or (self, key) in room.entries:  # Another lane may have encoded it meanwhile.
            return
        while room.size + size > MAX_BYTES:
            room.size -= room.entries.popitem(last=False)[1].size
        kept = tree_map_only(torch.Tensor, lambda t: _HostCopy(t.to("cpu", copy=True), t.device), output)
        room.entries[self, key] = _Entry(kept, size, cuts)
        room.size += size

    def clear(self) -> None:
        for key in [key for key in self._room.entries if key[0] is self]:
            self._room.size -= self._room.entries.pop(key).size
        self.hits = 0

    def counters(self) -> dict[str, float]:
        return {"prompt_cache_hits": self.hits}


class PromptCache:
    """One lane's way to the cached results of `encode_prompt`.

    `context` is whatever the embeddings depend on besides the arguments: the request's LoRAs. `cuts` is the
    list of `PromptTruncation`.
    """

    def __init__(self, embeddings: Embeddings, cuts: list[Cut]) -> None:
        self.embeddings, self._cuts = embeddings, cuts
        self.context: Hashable = None

    def around(self, owner: type, components: Mapping[str, Any], encode: Method) -> Method:
        """`owner` is the class that `encode` belongs to.

        Encoding may change a tokenizer's settings, which later code reads: LTX-2's connectors ask for its
        `padding_side`. So a hit leaves the tokenizers as the encoding did.
        """

        def cached(*args: Any, **kwargs: Any) -> Any:
            if not all(isinstance(leaf, _PLAIN) for leaf in tree_leaves((args, kwargs))):
                return encode(*args, **kwargs)  # An argument such as an image cannot be part of a key.
            key = (owner, self.context, text := repr((args, sorted(kwargs.items()))))
            if entry := self.embeddings.get(key):
                self._cuts += entry.cuts
                output, changed = entry.output
                for (name, setting), value in changed:
                    vars(components[name])[setting] = value
                return tree_map_only(_HostCopy, lambda h: h.values.to(h.device, copy=True), output)
            earlier, settings = len(self._cuts), _tokenizer_settings(components)
            output = encode(*args, **kwargs)
            changed = list(_tokenizer_settings(components).items() - settings.items())
            cuts = self._cuts[earlier:]
            size = sum(leaf.nbytes for leaf in tree_leaves(output) if isinstance(leaf, torch.Tensor))
            characters = len(text) + sum(len(cut.text) for cut in cuts)
            self.embeddings.keep(key, (output, changed), size + 4 * characters + _ENTRY_BYTES, cuts)
            return output

        return cached


def _tokenizer_settings(components: Mapping[str, Any]) -> dict[tuple[str, str], Any]:
    tokenizers = {name: part for name, part in components.items() if "tokenizer" in name}
    return {
        (name, setting): value
        for name, part in tokenizers.items()
        for setting, value in getattr(part, "__dict__", {}).items()
        if isinstance(value, _PLAIN)
    }
