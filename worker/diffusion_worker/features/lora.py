"""Gives each request its LoRAs, and no others.

All LoRAs wait in host memory. Those of a request, its "stack", are on the device only while it runs.

Some files also hold replacements: whole weights, such as norms, that take the place of the model's own.
diffusers would overwrite the model's weights permanently. Here they too last for one request.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from diffusion_api.spec import WorkerSpec
from diffusion_worker.compat import torch_compat
from diffusion_worker.features.lora_adapter import Upload
from diffusion_worker.features.lora_loading import LoadedLora
from diffusion_worker.host.lazy_cast import LazyCast
from diffusion_worker.protocol import LoraChoice, RequestParams, default_loras


def largest_stack(sizes: Mapping[str, int], spec: WorkerSpec) -> Sequence[str]:
    """The LoRAs of the request that takes the most device memory. `sizes` has the bytes of each."""
    named = sorted(sizes, key=sizes.__getitem__, reverse=True)[: spec.serving.limits.max_loras]
    defaults = [lora.name for lora in default_loras(spec) if lora.name in sizes]
    return max(named, defaults, key=lambda names: sum(sizes[name] for name in names))


class LoraManager:
    """Activates the LoRAs that each request names.

    Create it just before the offload manager takes over the models' weights. It turns each weight that a LoRA
    replaces into a buffer, which stays on the device.
    """

    def __init__(self, loras: Mapping[str, LoadedLora], upload: Upload) -> None:
        self._loras, self._upload = loras, upload
        for module, name in dict.fromkeys(place for lora in loras.values() for place in lora.replacements):
            own = getattr(module, name)
            delattr(module, name)
            module.register_buffer(name, own.cast() if isinstance(own, LazyCast) else own.detach())

    def weights(self) -> Iterator[torch.Tensor]:
        for lora in self._loras.values():
            yield from (*lora.adapter.weights(), *lora.replacements.values())

    def largest_stack(self, spec: WorkerSpec) -> tuple[LoraChoice, ...]:
        sizes = {name: lora.size for name, lora in self._loras.items()}
        return tuple(LoraChoice(name, 1.0) for name in largest_stack(sizes, spec))

    @contextmanager
    def around(self, pipeline: Any, params: RequestParams) -> Iterator[None]:
        """The runner enters this for each request."""
        scales: dict[Any, dict[str, float]] = defaultdict(dict)
        replacements: dict[tuple[Any, str], torch.Tensor] = {}
        with ExitStack() as undo:
            for position, choice in enumerate(params.loras):
                # A name that tells only the position lets LoRAs of the same shapes share compiled graphs.
                lora, adapter = self._loras[choice.name], f"stacked-{position}"
                lora.adapter.attach(adapter, self._upload, undo)
                replacements |= lora.replacements
                for layer in lora.adapter.layers:
                    scales[layer][adapter] = choice.scale
            for layer, by_adapter in scales.items():
                undo.callback(layer.set_adapter, [])
                layer.set_adapter(list(by_adapter), inference_mode=True)
                for adapter, scale in by_adapter.items():
                    layer.set_scale(adapter, scale)
            for (module, name), weight in replacements.items():
                buffers = torch_compat.buffer_table(module)
                undo.callback(buffers.__setitem__, name, buffers[name])
                buffers[name] = self._upload(weight)
            yield
