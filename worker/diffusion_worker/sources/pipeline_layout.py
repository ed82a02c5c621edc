"""Where on this machine each of a pipeline's components lies."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from diffusion_api.reasons import Failure, Reason
from diffusion_worker.sources import pipeline_index
from diffusion_worker.sources.pipeline_index import IndexEntry, PipelineIndex


@dataclass(frozen=True)
class PipelineLayout:
    """A pipeline's index, and the local folders that stand for the places that it names."""

    root: Path
    is_modular: bool
    index: Mapping[str, Any]  # In the form of model_index.json: a component is [library, class].
    index_file: str = pipeline_index.STANDARD_INDEX
    # The folder that the index gives each component, or why it gives none that may be read.
    bases: Mapping[str, Path | Failure] = field(default_factory=dict)
    replaced: Mapping[str, Path] = field(default_factory=dict)  # What model.components.NAME.uri names.
    entries: Mapping[str, IndexEntry] = field(default_factory=dict)

    @classmethod
    def of(
        cls, root: Path, index: PipelineIndex, linked: Mapping[str, Path], replaced: Mapping[str, Path]
    ) -> Self:
        """`linked` has the folders or single files that were fetched from other repositories."""
        names_in = partial(local_names, root)
        bases = {name: _base(root, index, name, linked.get(name)) for name in index.entries}
        content = index.in_standard_form(names_in, replaced)
        return cls(root, index.is_modular, content, index.file, bases, replaced, index.entries)

    def folder(self, name: str) -> Path:
        """The folder to load a tokenizer, a processor or a scheduler from, or a Failure."""
        return self.replaced.get(name) or self.base_folder(name)

    def base_folder(self, name: str) -> Path:
        """The folder that the index gives a component. It need not exist if the spec replaces that."""
        base = self.bases.get(name, self.root / name)
        if not isinstance(base, Failure):
            return base
        if name in self.replaced:
            return self.root / ".absent"
        raise base


def local_names(root: Path, folder: str) -> list[str]:
    """The names in a folder under `root`. One that is absent has none."""
    with suppress(FileNotFoundError, NotADirectoryError):
        return [path.name for path in (root / folder).iterdir()]
    return []


def _base(root: Path, index: PipelineIndex, name: str, linked: Path | None) -> Path | Failure:
    if linked is None:
        return _beside(root, index, name)
    if linked.is_dir():
        return linked
    if isinstance(beside := _beside(root, index, name), Path):
        return beside
    if linked.with_name("config.json").is_file():
        return linked.parent
    message = (
        f"{index.file} takes {name} from the single file {linked.name}, which has no config.json beside it. "
        f"Put one in the folder {name}/ beside the index, or set model.components.{name}.uri to a folder."
    )
    return Failure(Reason.CHECKPOINT_FILE_MISSING, message, name)


def _beside(root: Path, index: PipelineIndex, name: str) -> Path | Failure:
    entry = index.entries[name]
    folder = index.folder_beside(name, partial(local_names, root), weights=False)
    fix = f"Put it in the folder {name}/ beside the index, or set model.components.{name}.uri."
    if folder is None:
        where = repr(entry.place) + (f", in the subfolder {entry.subfolder!r}" if entry.subfolder else "")
        why = "" if entry.link else " An index may name a repository on the Hub, but no other path or URL."
        message = f"{name} does not lie beside {index.file}, which says that it is at {where}.{why} {fix}"
        return Failure(Reason.CHECKPOINT_FILE_MISSING, message, name)
    # A folder of the component's own name is the choice of whoever filled the volume, and not the index's.
    if folder != name and not (root / folder).resolve().is_relative_to(root.resolve()):
        message = f"{index.file} puts {name} in {folder}/, a link that leads out of the model's folder. {fix}"
        return Failure(Reason.CHECKPOINT_FILE_MISSING, message, name)
    return root / folder
