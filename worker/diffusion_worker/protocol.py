"""The messages between the supervisor and a rank. Nothing here imports torch, so both can use it.

Each rank has one connection to the supervisor. A rank holds any number of models, each under a *key* that the
supervisor never uses twice. So a model's old version can serve until its new one is ready.

    Start-up
      supervisor -> rank   RankSetup       as soon as the process exists
      rank -> supervisor   RankStarted     once it has opened its device and imported its libraries

    Each model, at any time after RankSetup
      supervisor -> rank   LoadModel       once the model has been fetched
      rank -> supervisor   WeightFiles     before it loads the model, and before each warm-up
      rank -> supervisor   ModelReport     whenever loading makes progress
      rank -> supervisor   PinningState    before and after each call that pins memory
      rank -> supervisor   KernelState     before and after it proves kernels that may end its process
      rank -> supervisor   ModelReady      after the warm-up
      rank -> supervisor   TierChanged     before ModelReady, and whenever the model moves to another tier
      supervisor -> rank   WakeModel       to bring it from the disk while other models serve
      supervisor -> rank   DropModel       once no request for it is under way

    Each request
      supervisor -> rank   RunRequest      to every rank of one rank group
      rank -> supervisor   StepStarted     before each call of a DiT, from the rank group's first rank
      supervisor -> rank   CancelRequest   to the rank group's first rank, if the caller stops waiting
      rank -> supervisor   RequestOutput   from every rank of the rank group, even after a cancellation

Up to `lanes` requests are under way on a rank group. Their messages may interleave. The supervisor chooses
the order of requests and of loads. The rank loads one model at a time, and chooses what to evict.

A model that fails sends a `ModelReport` with an error, and the rank forgets it. A rank that fails sends a
`Report` with an error, and the worker stops. If a load fails and the rank cannot try again by itself, it may
send `RestartRanks` instead. The supervisor then replaces all ranks, and start-up begins again. It does the
same for a rank that dies while it proves those kernels.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

from diffusion_api.report import Report, Tier
from diffusion_api.spec import Accelerator, Parallel
from diffusion_worker.config import WorkerConfig
from diffusion_worker.requests.capabilities import PipelineCapabilities
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.sources.model_files import ModelFiles


@dataclass(frozen=True)
class RestartRanks:
    """Asks the supervisor to start all ranks again, this time without what may have made the start fail."""

    cause: str = ""  # If set, the ranks use the ordinary loader instead of the host-weight plans.
    why_plain: str = ""  # If set, they compress nothing.
    why_unfused: str = ""  # If set, they dequantise with torch's operators.
    why_uncompiled: str = ""  # If set, they compile nothing that the spec has not asked for.
    lost_trials: frozenset[str] = frozenset()  # They skip these: see `rank/fitting/lost_trials.py`.


@dataclass(frozen=True)
class RankSetup:
    """The first message to a rank. `rendezvous` is a path at which the ranks find each other."""

    accelerator: Accelerator
    parallel: Parallel
    lanes: int  # How many requests it runs at one time.
    measures_memory: bool
    is_shared: bool  # It belongs to a pool, so its models must be able to leave the device.
    rendezvous: str = ""
    restart: RestartRanks | None = None
    packages: frozenset[str] = (
        frozenset()
    )  # The optional packages to import: see `compat/optional_imports.py`.
    compile_cache: Path | None = None  # A folder in which compiled graphs outlive the pod.
    memory_limit: int | None = None  # A pool's limit on host memory, which applies besides any cgroup's.
    cache: Path | None = None  # The cache folder, in which measurements outlive the pod.


@dataclass(frozen=True)
class RankStarted:
    """Says that a rank can load models. The report names its platform and its device."""

    report: Report


@dataclass(frozen=True)
class LoadModel:
    """Tells a rank to load a model and warm it up. It answers with `ModelReady`, or with an error."""

    model: str
    config: WorkerConfig
    files: ModelFiles


@dataclass(frozen=True)
class WakeModel:
    """Tells a rank to bring a model into host memory. It answers with `TierChanged`, or with an error."""

    model: str


@dataclass(frozen=True)
class DropModel:
    """Tells a rank to forget a model, even one that it is still loading. It gives no answer."""

    model: str


@dataclass(frozen=True)
class ModelReport:
    """Says how far a model has been loaded. If the report has an error, the rank no longer has the model."""

    model: str
    report: Report


@dataclass(frozen=True)
class ModelReady:
    """Says that a model has been warmed up and can take requests."""

    model: str
    report: Report
    capabilities: PipelineCapabilities


@dataclass(frozen=True)
class TierChanged:
    """Says where a model is now."""

    model: str
    tier: Tier


@dataclass(frozen=True)
class PinningState:
    """Says that a call to pin memory has begun or ended. It can hang, so the supervisor times it."""

    under_way: bool


@dataclass(frozen=True)
class KernelState:
    """Says that a proof of kernels has begun or ended. Triton aborts on a GPU that it does not know."""

    is_on_trial: bool
    are_compiled: bool = False  # They are those of torch.compile, and not the codec's.


class WeightFile(NamedTuple):
    """A file of weights, as it was when a rank began to use it."""

    path: Path
    inode: int
    size: int
    modified: int | None  # None for an entry of the host store, whose time changes when a worker attaches.

    @classmethod
    def at(cls, path: Path) -> Self:
        stat = path.stat()
        return cls(path, stat.st_ino, stat.st_size, stat.st_mtime_ns)


@dataclass(frozen=True)
class WeightFiles:
    """Names files that a rank may map, so that the supervisor can say which one caused a SIGBUS."""

    files: tuple[WeightFile, ...]


@dataclass(frozen=True)
class RunRequest:
    """Tells a rank to run a request. It answers with a `RequestOutput` of the same id.

    If the model has left for the disk meanwhile, the request waits on its lane until the model is back.
    """

    request_id: str
    model: str
    params: RequestParams
    log_id: str | None = None  # The request's X-Request-Id, which is only for the log.


@dataclass(frozen=True)
class CancelRequest:
    """Tells a rank to stop a request at its next step."""

    request_id: str


@dataclass(frozen=True)
class StepStarted:
    """Says that a DiT is about to run, or a VAE on one part of its work."""

    request_id: str
    seconds: float | None  # The time since the request's last step, if any.
    progress: float = 0  # The share of the request's steps that are done.


@dataclass(frozen=True)
class RequestOutput:
    """A rank's answer to a `RunRequest`.

    `outcome` is a RequestError, uint8 pixels as [image or frame, height, width, channel], or a
    `VideoWithSound`. Only the first rank of a rank group sends a result. The others send None in its place.
    """

    request_id: str
    outcome: Any
    report: Report  # That of the request's model.
    warnings: tuple[str, ...] = ()  # For the client. They are never logged.
