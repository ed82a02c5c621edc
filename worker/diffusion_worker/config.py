"""A worker's config: the spec, resolved once into the values that the worker acts on.

Here alone are `offload` and `legacyOffload` read, and fields that the user has set told from defaults.
Nothing changes a config afterwards. What a worker learns as it starts goes into its plan or its report.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple, Self

from diffusion_api import pins, policy
from diffusion_api.fields import quantity
from diffusion_api.pins import Pins
from diffusion_api.policy import Policy, Strategy
from diffusion_api.reasons import Reason
from diffusion_api.rules import RULES
from diffusion_api.spec import Accelerator, Cache, HostStore, Model, Parallel, Selector, Serving, WorkerSpec

ALL_BLOCKS = 100_000  # The largest value of `residentLayers`.
_BOTH: tuple[Selector, ...] = ("dit", "text_encoder")
_SIZE_LIMITS = frozenset({"max_pixels", "max_frames", "max_images"})


@dataclass(frozen=True)
class OffloadChoice:
    """One way to offload a pipeline. A spec names one, or leaves several to `mode: auto`."""

    strategy: Strategy
    components: tuple[Selector, ...] = ()
    allgather: tuple[Selector, ...] = ()
    resident_layers: int | None = None  # None leaves the number to a memory budget.
    name: str = ""  # Under `mode: auto`, a noun phrase for messages.
    # The components whose blocks may leave the device for a large request, if they are there.
    evictable: tuple[Selector, ...] = ()
    strict: bool = True  # A component that cannot be streamed stops the start, instead of staying.
    moves_encoders: bool = False  # The encoders move whole, although `components` does not name them.
    streams_vaes: bool = False  # A large VAE is streamed too. Only `mode: auto` asks for that.

    def as_spec(self) -> dict[str, Any] | None:
        """The value of `spec.offload` that asks for this choice."""
        if self.strategy == "none":
            return None
        if self.streams_vaes:
            return {"mode": "auto"}
        options: dict[str, Any] = {role: {"weightTransfer": "allgather"} for role in self.allgather}
        options |= {"dit": {"residentLayers": self.resident_layers}} if self.resident_layers else {}
        mode = "module" if self.strategy == "model_level" else "layer"
        return {"mode": mode, "components": list(self.components)} | (
            {"layerOptions": options} if options else {}
        )


class Pinning(NamedTuple):
    """Whether offloaded weights are pinned, and the most bytes to pin if the spec limits that."""

    enabled: bool = True
    cap: int | None = None


@dataclass(frozen=True)
class WorkerConfig:
    """What a worker serves, and how. The sections that need no resolving are the spec's own."""

    model: Model  # Its URIs name commits, where the preflight has found them.
    accelerator: Accelerator
    parallel: Parallel
    cache: Cache
    serving: Serving
    host_store: HostStore | None
    quantization: Literal["none", "int8", "fp8", "fp8-dynamic"]
    compile: bool | None  # None leaves it to the rank.
    attention_backend: str | None
    allows_fallbacks: bool
    chooses_offload: bool  # The spec has `mode: auto`.
    offload_choices: tuple[OffloadChoice, ...]  # Fastest first. There is one, except under `mode: auto`.
    pinning: Pinning
    compression: Literal["auto", "lossless", "none"]
    store_policy: Literal["Preferred", "Required"] | None
    memory_budget: int | None
    open_limits: frozenset[str]  # The limits on a request's size that the user has not set.
    shares_device: bool = False  # It is a member's, so every weight must be able to leave the device.
    link_commits: Mapping[str, str] = field(default_factory=dict)  # For the URIs that a modular index names.

    @classmethod
    def resolve(cls, spec: WorkerSpec, commit: str | None = None, others: Pins = ()) -> Self:
        """`commit` is that of `model.uri`, and `others` are those of the other URIs that can move."""
        asked, budget = policy.resolve(spec), spec.accelerator.memory_budget
        return cls(
            model=pins.apply(spec.model, commit, others),
            accelerator=spec.accelerator,
            parallel=spec.parallel,
            cache=spec.cache,
            serving=spec.serving,
            host_store=spec.host_store,
            quantization=spec.quantization,
            compile=spec.compile if spec.chooses_offload else bool(spec.compile),
            attention_backend=spec.attention_backend,
            allows_fallbacks=spec.fallback_policy == "Allow",
            chooses_offload=spec.chooses_offload,
            offload_choices=_automatic(spec, asked) if spec.chooses_offload else (_named(spec, asked),),
            pinning=Pinning(asked.pin_memory, _pin_cap(spec, asked)),
            compression=spec.offload.compression if spec.offload else "auto",
            store_policy=_store_policy(spec),
            memory_budget=None if budget is None else int(quantity(budget)),
            open_limits=_SIZE_LIMITS - spec.serving.limits.model_fields_set,
            link_commits=pins.of_links(others),
        )

    def as_member(self) -> Self:
        """The config on a rank that holds several models. Such a rank keeps all weights plain."""
        return replace(self, shares_device=True, compression="none")

    @property
    def measures_memory(self) -> bool:
        """Whether a rank measures its largest request, and fills the rest of its device."""
        return self.chooses_offload or self.memory_budget is not None

    def serving_within(self, measured: Mapping[str, int]) -> Serving:
        """The settings that requests meet. Under a budget, an open limit is what was `measured`."""
        if self.memory_budget is None:
            return self.serving
        closed = {name: measured[name] for name in self.open_limits if name in measured}
        return self.serving.model_copy(update={"limits": self.serving.limits.model_copy(update=closed)})


def choices_to_recommend(spec: WorkerSpec) -> tuple[OffloadChoice, ...]:
    """What `mode: auto` would choose among, as a user can name it. The spec's AllGather is kept."""
    gathered = policy.resolve(spec).allgather if spec.parallel.layout.weight_group_size > 1 else []
    choices = _automatic(spec, Policy(strategy="auto", components=list(_BOTH), allgather=gathered))
    return tuple(replace(choice, evictable=()) for choice in choices)


def _named(spec: WorkerSpec, asked: Policy) -> OffloadChoice:
    options = spec.offload.layer_options.dit if spec.offload else None
    is_given = asked.resident_layers or (options and "resident_layers" in options.model_fields_set)
    return OffloadChoice(
        asked.strategy,
        tuple(asked.components),
        tuple(asked.allgather),
        asked.resident_layers if is_given else None,
        # These two are how vLLM-Omni treats the legacy flags.
        strict=spec.offload is not None,
        moves_encoders=spec.offload is None and asked.strategy == "model_level",
    )


def _automatic(spec: WorkerSpec, asked: Policy) -> tuple[OffloadChoice, ...]:
    """The choices that the rules allow beside the spec's other fields."""
    movable = tuple(asked.components)

    def streaming(roles: tuple[Selector, ...], name: str) -> OffloadChoice:
        gathered = tuple(role for role in asked.allgather if role in roles)
        return OffloadChoice(
            "distributed_layer_wise" if gathered else "layer_wise", roles, gathered, name=name
        )

    def fastest_first() -> Iterator[OffloadChoice]:
        # Concurrent requests need layer mode, so for them this stands in for no offload.
        if spec.serving.max_concurrent_requests > 1 and "dit" in movable:
            yield OffloadChoice(
                "distributed_layer_wise", ("dit",), (), ALL_BLOCKS, "layer mode for the DiT alone"
            )
        yield OffloadChoice("none", name="no offload")
        if "text_encoder" in movable:
            yield streaming(("text_encoder",), "streaming only the text encoders")
        if "dit" in movable:
            yield OffloadChoice("model_level", movable, name="module mode")
            yield streaming(movable, "streaming")
            if not (spec.chooses_offload and spec.offload and spec.offload.components):
                yield replace(streaming(movable, "streaming (the VAE too)"), streams_vaes=True)

    return tuple(replace(each, evictable=movable) for each in fastest_first() if _is_allowed(each, spec))


def _is_allowed(choice: OffloadChoice, spec: WorkerSpec) -> bool:
    """Whether the choice suits the spec's parallelism and concurrency."""
    as_policy = Policy(
        strategy=choice.strategy, components=list(choice.components), allgather=list(choice.allgather)
    )
    concerned = (Reason.HSDP_CONFLICT, Reason.CONCURRENCY_NEEDS_STREAMING)
    return not any(rule.broken(spec, as_policy) for rule in RULES if rule.reason in concerned)


def _pin_cap(spec: WorkerSpec, asked: Policy) -> int | None:
    if asked.strategy != "distributed_layer_wise":
        return None
    return int(spec.legacy_offload.dlo_host_registration_limit_gib * 2**30) or None


def _store_policy(spec: WorkerSpec) -> Literal["Preferred", "Required"] | None:
    legacy = spec.legacy_offload.host_weight_runtime_mode
    if spec.host_store and spec.host_store.policy:
        return spec.host_store.policy
    if legacy == "required":
        return "Required"
    return "Preferred" if spec.host_store or legacy == "preferred" else None
