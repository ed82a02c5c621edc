"""A pod together with what its worker and its Events say of it."""

from collections.abc import Iterable
from dataclasses import dataclass

from diffusion_api.live_config import ModelEntry
from diffusion_api.report import Report, Stage
from diffusion_kube.objects import Object, condition, dig, seconds
from diffusion_kube.pods import is_live, is_ready, is_running, worker_status


@dataclass(frozen=True)
class PodView:
    """A pod, with its worker's current report and the errors that only its Events tell of."""

    pod: Object
    report: Report | None = None
    mount_error: str | None = None
    sandbox_error: str | None = None

    @property
    def ready(self) -> bool:
        return is_ready(self.pod)

    @property
    def unready_since(self) -> float:
        ready = condition(self.pod, "Ready")
        return seconds(ready.get("lastTransitionTime") or self.pod["metadata"]["creationTimestamp"])

    @property
    def stage(self) -> str:
        if self.report:
            return self.report.stage
        return Stage.STARTING if is_running(self.pod) else "Pending"

    @property
    def has_unpinned_links(self) -> bool:
        """Whether its worker says so, or said so before it last ended."""
        ends = (dig(worker_status(self.pod), key, "terminated", "message") for key in ("state", "lastState"))
        reports = [self.report] if self.report else map(Report.parse, filter(None, ends))
        return any(report and report.unpinned_links for report in reports)

    def serves(self, entry: ModelEntry) -> bool:
        return bool(self.report and self.report.live_digest == entry.digest and not self.report.live_error)


def any_ready(views: Iterable[PodView]) -> bool:
    return any(view.ready and is_live(view.pod) for view in views)
