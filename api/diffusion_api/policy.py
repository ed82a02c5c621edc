"""The offload policy that a worker carries out.

A spec can ask for offload through `offload` or `legacyOffload`. Both resolve to one `Policy`, so that no
other code has to handle two forms.
"""

from typing import Literal

from pydantic import Field

from diffusion_api.record import Record
from diffusion_api.spec import LegacyOffload, Offload, Selector, WorkerSpec

Strategy = Literal["none", "model_level", "layer_wise", "distributed_layer_wise", "auto"]
_BOTH: tuple[Selector, ...] = ("dit", "text_encoder")


class Policy(Record):
    """The resolved offload settings: the strategy, and the components to which it applies."""

    strategy: Strategy = Field(description="The offload strategy that the spec resolves to.")
    components: list[Selector] = Field(
        [], max_length=2, description="What is offloaded, or with auto what may be."
    )
    allgather: list[Selector] = Field([], max_length=2, description="What is transferred by AllGather.")
    resident_layers: int = Field(0, description="Blocks of each DiT that are asked to stay on the device.")
    pin_memory: bool = Field(True, description="Whether the host copy is asked to be pinned.")


def legacy_strategy(legacy: LegacyOffload) -> Strategy:
    """The strategy that the legacy flags select. The most capable flag that is set wins."""
    if legacy.enable_distributed_layerwise_offload:
        return "distributed_layer_wise"
    if legacy.enable_layerwise_offload:
        return "layer_wise"
    return "model_level" if legacy.enable_cpu_offload else "none"


def resolve(spec: WorkerSpec) -> Policy:
    """The policy of a spec. This also works for a spec that breaks a rule, because rules read the policy."""
    return _compact(spec.offload, spec.legacy_offload) if spec.offload else _legacy(spec.legacy_offload)


def _compact(offload: Offload, legacy: LegacyOffload) -> Policy:
    options = offload.layer_options.given()
    allgather = [name for name, given in options.items() if given.weight_transfer == "allgather"]
    resident = options["dit"].resident_layers if "dit" in options else 0
    streaming: Strategy = "distributed_layer_wise" if allgather or resident else "layer_wise"
    strategies: dict[str, Strategy] = {"auto": "auto", "module": "model_level", "layer": streaming}
    return Policy(
        strategy=strategies[offload.mode],
        components=sorted(set(offload.components or _BOTH)),
        allgather=allgather,
        resident_layers=resident,
        pin_memory=legacy.pin_cpu_memory if offload.pin_memory is None else offload.pin_memory,
    )


def _legacy(legacy: LegacyOffload) -> Policy:
    strategy = legacy_strategy(legacy)
    distributed = strategy == "distributed_layer_wise"
    return Policy(
        strategy=strategy,
        components=[] if strategy == "none" else ["dit"],
        allgather=["dit"] if distributed and legacy.dlo_use_allgather else [],
        resident_layers=legacy.dlo_resident_layers if distributed else 0,
        pin_memory=legacy.pin_cpu_memory,
    )
