"""Says where the files of a model and of its LoRAs are on this machine."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path

from diffusion_api import uri
from diffusion_api.reasons import Failure
from diffusion_api.spec import Model
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources import (
    pipeline_index,
    selection,
    weight_files,
)
from diffusion_worker.sources.pipeline_index import HubLink, PipelineIndex
from diffusion_worker.sources.pipeline_layout import PipelineLayout, local_names


@dataclass(frozen=True)
class WeightsLocation:
    """Weights that are not in the pipeline's own folder: a model's folder, or one file."""

    path: Path
    revision: str | None = None
    headers_only: bool = False
    link: HubLink | None = None  # Set if a modular index names the place, and not the spec.


@dataclass(frozen=True)
class ModelFiles:
    """Where a model and its LoRAs are on this machine."""

    root: Path  # The pipeline's folder. With a `checkpoint`, it need hold only configs and tokenizers.
    revision: str | None = None  # That of model.uri.
    loras: tuple[LoraFile, ...] = ()
    headers_only: bool = False  # The weight files in `root` are sparse, and hold only their headers.
    claims: Path | None = None  # The folder of the PVCs, one of which may be the host store.
    checkpoint: WeightsLocation | None = None  # Set if model.uri is one file that holds several components.
    components: Mapping[str, WeightsLocation] = field(default_factory=dict)  # Those with a uri of their own.
    # Why a listed LoRA could not be fetched, by its name. That fails only the requests that name it.
    missing_loras: Mapping[str, Failure] = field(default_factory=dict)
    # The components of a modular pipeline that come from other repositories, which its index names.
    linked: Mapping[str, WeightsLocation] = field(default_factory=dict)

    def layout(self, model: Model) -> PipelineLayout:
        """Which index is in use, and where each component lies."""
        with naming_unreadable_files():
            index = index_in(self.root, model)
            return PipelineLayout.of(self.root, index, _paths(self.linked), _paths(self.components))

    @property
    def folders(self) -> list[Path]:
        """The folders that hold the models' configs."""
        others = (*self.components.values(), *self.linked.values())
        return [self.root, *(other.path for other in others if other.path.is_dir())]

    @property
    def link_commits(self) -> dict[str, str]:
        """The commit that was read of each repository that the index names."""
        return {each.link.uri: each.revision for each in self.linked.values() if each.link and each.revision}


def _paths(locations: Mapping[str, WeightsLocation]) -> dict[str, Path]:
    return {name: location.path for name, location in locations.items()}


def index_in(root: Path, model: Model) -> PipelineIndex:
    origin = model.config_uri or model.uri
    return pipeline_index.read(origin, local_names(root, ""), root.joinpath, model.pipeline_class)


def weight_paths(model: Model, files: ModelFiles) -> list[Path]:
    """The weight files that loading is likely to read. It leaves any error in them for planning to report."""
    # Which of a local folder's models a few workflows need is not known before diffusers is imported.
    is_known = not model.workflows or uri.parse(model.config_uri or model.uri).is_downloaded
    places = [(files.root, selection.pipeline("", model))] if is_known else []
    places += [
        (own.path, selection.component("", name, None, model.variant))
        for name, own in {**files.linked, **files.components}.items()
    ]
    paths = [files.checkpoint.path] if files.checkpoint else []
    for place, wanted in places:
        with suppress(Failure, OSError):
            names = wanted.choose(selection.names_under(place), place.joinpath) if place.is_dir() else [""]
            paths += (place / name for name in names)
    return [path for path in paths if path.name.endswith(weight_files.SINGLE_FILE_SUFFIXES)]


@contextmanager
def naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise weight_files.unreadable(error, str(error.filename)) from error
