"""A pool's rank in this process, driven by the supervisor's messages."""

import threading
import uuid
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from diffusion_api.report import Report, Tier
from diffusion_api.spec import WorkerSpec
from diffusion_worker.config import WorkerConfig
from diffusion_worker.distributed.parallel_state import ParallelState
from diffusion_worker.platforms.base import Platform
from diffusion_worker.protocol import (
    LoadModel,
    ModelReady,
    ModelReport,
    RankSetup,
    RequestOutput,
    RunRequest,
    TierChanged,
)
from diffusion_worker.rank.models import Models
from diffusion_worker.rank.reporting import Reporter
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.sources import fetcher
from diffusion_worker.sources.base import Folders

_PATIENCE = 600


class PoolRank:
    """Keeps the latest that the rank has said of each model."""

    def __init__(
        self, platform: Platform, undo: ExitStack, lanes: int = 1, cache: Path | None = None
    ) -> None:
        self.tiers: dict[str, Tier] = {}
        self.reports: dict[str, Report] = {}
        self._outputs: dict[str, RequestOutput] = {}
        self._changed, self._lanes = threading.Condition(), lanes
        self._error: Report | None = None
        spec = self._spec(Path("/"), {})
        setup = RankSetup(
            spec.accelerator, spec.parallel, lanes, measures_memory=True, is_shared=True, cache=cache
        )
        self.models = Models(setup, platform, ParallelState(), Reporter(self._receive), undo)

    def start_loading(self, name: str, folder: Path, **fields: Any) -> None:
        config = WorkerConfig.resolve(self._spec(folder, fields))
        files = fetcher.fetch(config.model, Folders(folder, folder), lambda _: None)
        self.models.handle(LoadModel(name, config, files))

    def loaded(self, name: str) -> Report:
        """Wait until the model is ready or has failed."""
        self.until(lambda: (r := self.reports.get(name)) and (r.error or r.stage == "Serving"))
        return self.reports[name]

    def load(self, name: str, folder: Path, **fields: Any) -> Report:
        self.start_loading(name, folder, **fields)
        return self.loaded(name)

    def run(self, name: str, params: RequestParams, lane: int = 0) -> Any:
        """The request's pixels, or its RequestError."""
        self.models.run(RunRequest(key := uuid.uuid4().hex, name, params), threading.Event(), lane)
        output = self._outputs.pop(key)
        if name in self.reports and not self.reports[name].error:
            self.reports[name] = output.report
        return output.outcome

    def copied_bytes(self, name: str) -> int:
        """The weight bytes that have been copied for the model, as of its latest request."""
        return sum(component.streamed_bytes for component in self.reports[name].components)

    def until(self, condition: Callable[[], object]) -> None:
        with self._changed:
            is_met = self._changed.wait_for(lambda: self._error or condition(), _PATIENCE)
        if self._error or not is_met:
            raise RuntimeError(f"The rank has failed or hangs: {self._error}")

    def _spec(self, folder: Path, fields: dict[str, Any]) -> WorkerSpec:
        model = {"uri": f"file://{folder}"} | fields.get("model", {})
        serving = {"maxConcurrentRequests": self._lanes} | fields.get("serving", {})
        own = {"accelerator": {"type": "emulated"}, "offload": {"mode": "auto"}, "compile": False}
        return WorkerSpec.model_validate(own | fields | {"model": model, "serving": serving})

    def _receive(self, message: object) -> None:
        with self._changed:
            match message:
                case ModelReport(name, report) | ModelReady(name, report):
                    self.reports[name] = report
                case TierChanged(name, tier):
                    self.tiers[name] = tier
                case RequestOutput(request_id):
                    self._outputs[request_id] = message
                case Report():
                    self._error = message
            self._changed.notify_all()
