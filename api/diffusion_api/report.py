"""The report: what a worker says of itself, at GET /status and in its termination message.

Every field is bounded, because the operator reads this from a container that users control.

To add a counter, add a field to `Report` that is marked with `Counter`. Return its value from the `counters`
method of an offload backend, or of anything in `Lanes.counter_sources`. It is then summed over the
ranks and exported as a metric.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from functools import cache
from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field

from diffusion_api.names import MAX_MEMBERS
from diffusion_api.reasons import Failure
from diffusion_api.record import Code, Count, Name, Record, Seconds, Text, clip

REPORT_BYTES = 256 * 1024
TERMINATION_BYTES = 4096
MAX_ENTRIES = 64
MODEL_CARD_BYTES = 16 * 1024
_DETAILS = (
    "budget",
    "stage_seconds",
    "choice",
    "compression",
    "compilation",
    "sampling",
    "separate_passes",
    "advice",
)


@dataclass(frozen=True)
class Metric:
    """Marks a field that the worker exports to Prometheus, as `diffusion_worker_` and the field's name."""

    help: str


class Counter(Metric):
    """Marks a field that only grows. A pod's value is the sum over its ranks."""


class Gauge(Metric):
    """Marks a field that holds one rank's current value."""


@cache
def fields_marked(record: type[BaseModel], kind: type[Metric]) -> Mapping[str, str]:
    """The help text of each field that has this mark, by the field's name."""
    fields = record.model_fields.items()
    return {name: mark.help for name, field in fields for mark in field.metadata if isinstance(mark, kind)}


class Stage(StrEnum):
    """A worker's stages, in order."""

    STARTING = "Starting"
    FETCHING = "Fetching"
    PLANNING = "Planning"
    LOADING = "Loading"
    WARMING_UP = "WarmingUp"
    SERVING = "Serving"


class Finding(Record):
    """One occurrence of a reason."""

    reason: Code = Field(description="A code from the catalogue.")
    component: Name | None = Field(None, description="The pipeline component that it concerns.")
    message: Text = Field("", description="The facts.")
    hint: Text = Field("", description="What to change.")

    @classmethod
    def of(cls, failure: Failure) -> Self:
        reason = failure.reason
        return cls(
            reason=reason.value, component=failure.component, message=failure.message, hint=reason.hint
        )


class ComponentReport(Record):
    """Where one component's weights are, and how many bytes of them have moved."""

    name: Name
    role: Name = "other"
    dtype: Name = ""
    placement: Name = "device"  # device | streamed | turns | gathered | sharded
    backing: Name  # checkpoint_mmap | ordinary_loader
    blocks: Count = 0
    resident_blocks: Count = 0
    weight_bytes: Count = 0
    non_block_bytes: Count = 0
    resident_bytes: Count = 0
    device_bytes: Annotated[Count, Gauge("The most weight bytes on the device at one time.")] = 0
    pinned_bytes: Annotated[Count, Gauge("Weight bytes in pinned host memory.")] = 0
    streamed_bytes: Annotated[Count, Counter("Weight bytes copied to the device.")] = 0
    gathered_bytes: Annotated[Count, Counter("Weight bytes received from other ranks.")] = 0
    store: Name | None = None  # built | reused


class BudgetReport(Record):
    """How one rank spends accelerator.memoryBudget, and the largest request that it was measured for."""

    budget_bytes: Count
    context_bytes: Count
    activation_bytes: Count
    peak_bytes: Count = 0
    max_pixels: Count
    max_frames: Count
    max_images: Count


class PodNeeds(Record):
    """What a worker's pod needs from its node, as the preflight plans it."""

    memory_bytes: Count  # This includes /dev/shm.
    unpinned_memory_bytes: Count  # The same, if the spec had pinMemory: false.
    shared_memory_bytes: Count
    disk_bytes: Count
    download_bytes: Count  # The part of the disk that a cache PVC would hold instead.


# Where a worker holds a model: some of its blocks are on the device, it is in host memory, or it is neither.
Tier = Literal["device", "host", "disk"]


class MemberSummary(Record):
    """One member of a pool on one worker. GET /status/NAME gives its whole report."""

    name: Name
    live_digest: Name  # That of the entry that the worker has acted on. It may still be loading it.
    stage: Code  # It stays Serving in every tier, once the member has been warmed up.
    tier: Tier
    error: Finding | None = None


class Report(Record):
    """The state of one rank, or of a whole worker.

    After a failure, `stage` is the one that failed and `error` says why.
    """

    version: Literal[1] = 1
    stage: Code
    backend: Name | None = None
    platform: Name | None = None
    device: Name | None = None
    pipeline: Name | None = None
    revision: Name | None = None
    # From a preflight: the next few of `diffusion_api.pins`.
    pins: list[Name] | None = Field(None, max_length=MAX_ENTRIES)
    # From a preflight: the commit of each repository that a modular index names.
    links: dict[Name, Name] | None = Field(None, max_length=MAX_ENTRIES)
    # From a worker: it was given no commit for one of those repositories, and resolves that itself.
    unpinned_links: bool | None = None
    percent: Count | None = None  # Of the current stage, where that is known.
    host_bytes: Count | None = None  # The host memory that the weights are planned to need.
    # The part of that which lets resident blocks leave the device for a large request.
    evictable_host_bytes: Count | None = None
    ring_bytes: Count = 0
    prefetch_misses: Annotated[Count, Counter("Blocks that were needed before they were asked for.")] = 0
    stall_seconds: Annotated[Seconds, Counter("Time for which compute waited for weights.")] = 0.0
    link_seconds: Annotated[Seconds, Counter("Time for which a link from host to device was busy.")] = 0.0
    link_bytes: Annotated[Count, Counter("Bytes that the links moved in that time.")] = 0
    cached_passes: Annotated[Count, Counter("Calls of a DiT that skipped blocks.")] = 0
    shared_passes: Annotated[
        Count, Counter("Calls of a DiT that shared another call's copies of blocks.")
    ] = 0
    wasted_passes: Annotated[Count, Counter("Calls of a DiT that were run on a wrong guess.")] = 0
    prompt_cache_hits: Annotated[Count, Counter("Prompts that were not encoded again.")] = 0
    compilations: Annotated[Count, Counter("Graphs that the ranks have compiled.")] = 0
    reruns: Annotated[Count, Counter("Requests that ran out of device memory, and ran again with more.")] = 0
    evicted_blocks: Annotated[Count, Counter("Resident blocks that made room for a large request.")] = 0
    # How long each stage of the start has taken. The supervisor fills this in.
    stage_seconds: dict[Code, Seconds] | None = Field(None, max_length=MAX_ENTRIES)
    ranks: Count = 1
    budget: BudgetReport | None = None
    choice: Text | None = None  # With offload.mode: auto, the placement that was chosen, and why.
    compression: Text | None = None  # How far the offloaded blocks are compressed, or why they are not.
    # Under a device limit: `measured` by this start, or `reused` from one that kept them in the cache.
    measurements: Name | None = None
    compilation: Text | None = None  # Whether the DiTs' blocks are compiled, and why.
    sampling: Text | None = None  # The marks of a denoiser's single file, and the settings that they gave.
    separate_passes: Text | None = None  # Why each guidance pass copies the blocks again, if it does.
    advice: Finding | None = None  # Set while recent requests were slower than they could be.
    # Whether the pipeline makes videos, and so has jobs. The operator knows an old image by its absence.
    makes_videos: bool | None = None
    # From a worker that serves: its entry of /v1/models as JSON, without its LoRAs.
    model_card: str | None = Field(None, max_length=MODEL_CARD_BYTES)
    needs: PodNeeds | None = None  # From a preflight.
    # The digest of the model's entry in the live config. A worker that reads no live config has none.
    live_digest: Name | None = None
    # Why the worker could not take up that entry, and serves the one before it.
    live_error: Finding | None = None
    members: list[MemberSummary] | None = Field(None, max_length=MAX_MEMBERS)  # From a pool's worker.
    error: Finding | None = None
    # Required, so that a garbled report never reads as "no fallback".
    fallback_reasons: list[Finding] = Field(max_length=MAX_ENTRIES)
    components: list[ComponentReport] = Field([], max_length=MAX_ENTRIES)

    @classmethod
    def parse(cls, text: str | bytes) -> Self | None:
        return super().parse(text) if len(text) <= REPORT_BYTES else None

    @property
    def is_from_an_old_image(self) -> bool:
        """For the report of a serving worker, or of a preflight that has passed.

        Every image that has a job server says whether its model makes videos, once it has looked at it.
        """
        says_nothing = self.makes_videos is None and self.members is None
        return self.stage in (Stage.PLANNING, Stage.SERVING) and says_nothing

    def with_counters(self, counts: Mapping[str, float]) -> Self:
        if unknown := counts.keys() - fields_marked(type(self), Counter).keys():
            raise ValueError(f"The report declares no counter named {', '.join(sorted(unknown))}.")
        return self.model_copy(update=counts)

    def to_json(self) -> bytes:
        return self.model_dump_json(exclude_none=True).encode()

    def termination_message(self) -> bytes:
        """Valid JSON within the kubelet's limit. The error is the last thing to be cut."""
        report = self
        while len(text := report.to_json()) > TERMINATION_BYTES:
            cut: dict[str, object]
            if report.model_card:
                cut = {"model_card": None}
            elif report.components or report.members or report.live_error:
                cut = {"components": [], "members": None, "live_error": None}
            elif any(getattr(report, name) for name in _DETAILS):
                cut = dict.fromkeys(_DETAILS)
            elif report.fallback_reasons:
                cut = {"fallback_reasons": report.fallback_reasons[:-1]}
            elif report.links:
                cut = {"links": dict(list(report.links.items())[:-1])}
            elif report.device or report.pipeline or report.revision or report.needs:
                cut = dict.fromkeys(("device", "pipeline", "revision", "needs"))
            elif (error := report.error) and len(error.message) + len(error.hint) > 128:
                halves = {"message": error.message, "hint": error.hint}
                halved = {key: clip(value, len(value) // 2 + 1) for key, value in halves.items()}
                cut = {"error": error.model_copy(update=halved)}
            else:
                cut = {"backend": None, "platform": None}
            report = report.model_copy(update=cut)
        return text
