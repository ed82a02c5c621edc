"""The interface between the worker and one kind of diffusers' pipelines.

To add a kind, subclass `PipelineAdapter` in a package of its own, and choose it in `registry.py`.

Of a built pipeline, the rest of the worker assumes only that it has a `config`, a dict of its `components`,
and an attribute for each of those.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import nn

from diffusion_api.reasons import Failure
from diffusion_api.spec import Cache
from diffusion_worker.pipelines.call_forms import CallForm
from diffusion_worker.pipelines.dimensions import Dimensions
from diffusion_worker.pipelines.facts.sampling import Sampling
from diffusion_worker.pipelines.outputs import Output
from diffusion_worker.pipelines.progress import Progress
from diffusion_worker.pipelines.prompts.prompt_cache import PromptCache
from diffusion_worker.pipelines.prompts.prompt_truncation import PromptTruncation
from diffusion_worker.requests.capabilities import Parameter


@dataclass(frozen=True)
class ExpectedComponent:
    """A component that a pipeline takes."""

    required: bool
    model_classes: tuple[type, ...]  # Empty if it is no model, or if the pipeline names no class for it.


@dataclass(frozen=True)
class CallObserver:
    """What an adapter keeps informed while its pipeline runs."""

    progress: Progress
    # Call this before the first step, with any of width, height and num_frames that the pipeline has settled
    # on. The flag is set if the output is certain to have them. It raises a RequestError to refuse them.
    check_shape: Callable[[Mapping[str, int], bool], None]


class PipelineAdapter(ABC):
    """Says what one saved pipeline takes and returns, builds it, and calls it.

    An adapter holds no models and no state of a request, so all of a rank's lanes share one.
    """

    name: str  # Of the pipeline's class.
    index: Mapping[str, Any]  # In the form of model_index.json: a component is [library, class].

    # These need only the pipeline's index.

    @property
    @abstractmethod
    def components(self) -> Mapping[str, ExpectedComponent]:
        """The components that the pipeline takes. Other entries of the index are not loaded."""

    @property
    @abstractmethod
    def parameters(self) -> Mapping[str, Parameter]:
        """The arguments of a call. One that is in `ALIASES` appears under its usual name."""

    @property
    @abstractmethod
    def makes(self) -> Literal["images", "video"] | None:
        """What the pipeline says that it returns, or None if only a run can show that."""

    @property
    def may_make_videos(self) -> bool:
        """False only if it surely makes images."""
        return "num_frames" in self.parameters or self.makes != "images"

    @abstractmethod
    def check_servable(self) -> None:
        """Raise a Failure if no request for an image or a video could ever use the pipeline."""

    @abstractmethod
    def check_warm_up_params(self, params: Mapping[str, Any]) -> None:
        """Raise a Failure if `serving.warmup.params` has a name that a spec cannot set."""

    @abstractmethod
    def prompt_cache_fallbacks(self, cache: Cache) -> Iterator[Failure]:
        """Why the pipeline's prompt embeddings cannot be cached, if the spec asks for that."""

    # These work on meta models too.

    @abstractmethod
    def build(self, models: Mapping[str, nn.Module], sampling: Sampling) -> Any:
        """The pipeline around these models. `building.build_pipeline` applies the rest of `sampling`."""

    def dimensions(self, pipeline: Any, dits: Sequence[Any]) -> Dimensions:
        """The sizes, lengths and classes that the pipeline's configs allow."""
        return Dimensions(pipeline, dits)

    @abstractmethod
    def call_forms(self, pipeline: Any) -> list[CallForm]:
        """Every plausible way to call the pipeline, simplest first. Each has a task and its file inputs."""

    def never_guides(self, pipeline: Any, dits: Sequence[Any]) -> bool:
        """Whether the configs leave guidance_scale with no effect, and there is no true_cfg_scale either."""
        return False

    def task_pipeline_forms(self, pipeline: Any, video: bool) -> Iterator[CallForm]:
        """The calls that start from an image, on task pipelines that share this one's components."""
        return iter(())

    # These need weights.

    @abstractmethod
    def prepare_to_serve(
        self, pipeline: Any, truncation: PromptTruncation, prompts: PromptCache | None, undo: ExitStack
    ) -> None:
        """Wrap a warm pipeline's own checks and its encoding of prompts, until `undo` closes."""

    @abstractmethod
    def call(
        self, form: CallForm, arguments: Mapping[str, Any], generator: torch.Generator, observer: CallObserver
    ) -> Output:
        """Run the form's pipeline with a request's arguments, and read what it returns."""
