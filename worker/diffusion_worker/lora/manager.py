"""Gives each request its LoRAs, and no others.

LoRAs wait in host memory. Those of a request, its "stack", are on the device only while it runs.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from diffusion_api.reasons import Reason
from diffusion_worker.distributed.lockstep import Lockstep
from diffusion_worker.lora import control
from diffusion_worker.lora.changes import Convert
from diffusion_worker.lora.model_loras import ModelLoras, Stack
from diffusion_worker.lora.patch import patch
from diffusion_worker.lora.targets import Place
from diffusion_worker.lora.term import Term
from diffusion_worker.pipelines.pipeline_info import PipelineInfo
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams


class LoraManager:
    """Applies the LoRAs that each request names to one lane's models. All lanes share `loras`.

    `warnings` collects what the client of the running request should be told.
    """

    def __init__(
        self,
        loras: ModelLoras,
        info: PipelineInfo,
        models: Mapping[str, nn.Module],
        upload: Convert,
        warnings: list[str],
        lockstep: Lockstep,
    ) -> None:
        self._lockstep = lockstep
        self.loras, self._upload, self._warnings = loras, upload, warnings
        self._stack: Stack | None = None
        self._by_path: dict[tuple[str, str], nn.Module] = {
            (name, path): module for name, model in models.items() for path, module in model.named_modules()
        }
        self._to_widen = [models[name] for name in info.dits if control.needs_control_lora(info)]

    @contextmanager
    def taken(self, params: RequestParams) -> Iterator[Stack]:
        """Hold a request's LoRAs in host memory. The runner enters this before the lane's turn."""
        try:
            with self.loras.taken(params) as self._stack:
                self._warnings += self._stack.warnings
                yield self._stack
        finally:
            self._stack = None

    @contextmanager
    def around(self, params: RequestParams) -> Iterator[None]:
        """The runner enters this for each call of the pipeline, inside `taken`."""
        assert self._stack
        loras = self._stack.loras
        terms: dict[nn.Module, list[Term]] = defaultdict(list)
        # Rounding depends on the order of a sum, so the order must not be the request's.
        for choice in sorted(params.loras):
            for module, term in loras[choice.name].terms(choice.scale, self._upload, self._module_at):
                terms[module].append(term)
        # Each rank has read the files by itself, and its part of the image must not come from other ones.
        if not self._lockstep.all_have(repr([lora.file.version for lora in loras.values()])):
            message = "lora cannot be applied. A file changed while the GPUs were reading it. Try again."
            raise RequestError(400, message, "lora", Reason.LORA_FAILED.value)
        with ExitStack() as undo:
            for dit in self._to_widen:
                self._widen(dit, terms, undo)
            for module, its_terms in terms.items():
                patch(module, its_terms, undo)
            yield

    def warn_of_idle_dits(self, idle: Collection[nn.Module]) -> None:
        """Name each LoRA that changes only DiTs which the request has not run. Call this inside `taken`."""
        assert self._stack
        for name, lora in self._stack.loras.items() if idle else ():
            changed = sorted({update.place.component for update in lora.updates})
            if all(self._by_path[component, ""] in idle for component in changed):
                self._warnings.append(
                    f"The LoRA {name} has no effect: it changes {' and '.join(changed)}, which this request "
                    "does not run. Its component in model.loras chooses the DiT."
                )

    def _module_at(self, place: Place) -> nn.Module:
        return self._by_path[place.component, place.module]

    def _widen(self, dit: Any, terms: dict[nn.Module, list[Term]], undo: ExitStack) -> None:
        """Let the plain FLUX.1 take a control image. Its patched input layer passes that only to LoRAs."""
        layer = getattr(dit, control.INPUT_LAYER)
        undo.callback(dit.register_to_config, in_channels=dit.config.in_channels)
        dit.register_to_config(in_channels=2 * layer.in_features)
        if all(term.change.shape[1] <= layer.in_features for term in terms[layer]):
            self._warnings.append("The control image has no effect, because lora names no Control LoRA.")
