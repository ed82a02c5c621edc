"""One row of the table of modular families."""

from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(frozen=True, eq=False)
class Family:
    title: str
    pipeline: str  # The name of diffusers' class.
    build: Callable[[], dict]  # The components and config values, as `update_components` takes them.
    # Diffusers' arguments for each workflow that a request can reach. The first is the plainest. A pipeline
    # that names no workflows has one, under any name.
    workflows: dict[str, dict]
    unserved: dict[str, str] = field(default_factory=dict)  # The cause, for each of its other workflows.
    output: str = "images"  # Or "videos".
    keep: tuple[str, ...] = ()  # The models whose weights stay as `build` has set them.
    everyday: bool = False  # Whether `make test` serves it. The other families are exhaustive.
    # For a workflow with arguments that are neither JSON nor images: the form's fields that stand for those.
    # Bytes, or a list of bytes and images, are sent as files.
    forms: dict[str, dict] = field(default_factory=dict)

    @property
    def arguments(self):
        return next(iter(self.workflows.values()))
