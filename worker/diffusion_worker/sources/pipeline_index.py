"""A pipeline's index: model_index.json, or a modular pipeline's modular_model_index.json.

A modular index also says where each component was once loaded from or saved to. That text comes with the
model, so it is never used as a path on this machine. All of this works on names, for a folder or a listing.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from diffusion_api import pins, uri
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import is_modular_class
from diffusion_worker.sources import weight_files

STANDARD_INDEX, MODULAR_INDEX = "model_index.json", "modular_model_index.json"
CUSTOM_BLOCKS = "modular_config.json"  # It names a module of the repository that defines the blocks.
INDEXES = (STANDARD_INDEX, MODULAR_INDEX)
NamesIn = Callable[[str], Collection[str]]  # The names in a folder under the index's own, which is "".
# The classes that have no weights, by library and name, and the files that show that a folder holds one.
_WEIGHTLESS = (
    ("transformers", "Tokenizer(Fast|Base)?$|Backend$", ("tokenizer_config.json", "tokenizer.json")),
    ("transformers", "Processor|FeatureExtractor", ("preprocessor_config.json", "processor_config.json")),
    ("transformers", "Processor", ("video_preprocessor_config.json", "tokenizer_config.json")),
    ("diffusers", "Scheduler", ("scheduler_config.json",)),
    ("diffusers", "Guidance$", ("guider_config.json",)),
    ("diffusers", "Processor$", ("config.json",)),
)
_HUB_FILE = re.compile(
    r"(?:https://)?(?:huggingface|hf)\.co/([^/]+/[^/]+)/(?:(?:blob|resolve)/([^/]+)/)?(.+)"
)
_PLAIN_NAME = re.compile(r"[^/\\\x00-\x1f\ud800-\udfff]{1,255}")


@dataclass(frozen=True)
class HubLink:
    """A repository that an index names for a component, and the component's folder or single file in it."""

    uri: str
    subfolder: str = ""
    file: str | None = None


@dataclass(frozen=True)
class IndexEntry:
    """A component as an index names it. Only a modular index gives more than its class."""

    name: str
    package: str
    class_name: str
    place: str | None = None  # A repository, a URL or a path.
    subfolder: str | None = None
    variant: str | None = None
    revision: str | None = None

    @property
    def libraries(self) -> tuple[str, ...]:
        """A class from a pipeline's own package may be built on either library."""
        return (self.package,) if self.package in weight_files.LIBRARIES else weight_files.LIBRARIES

    @property
    def configs(self) -> tuple[str, ...]:
        """A folder that holds the component has one of these files."""
        return self._weightless_configs or ("config.json",)

    @property
    def has_weights(self) -> bool:
        return not self._weightless_configs

    @property
    def _weightless_configs(self) -> tuple[str, ...]:
        return tuple(
            file
            for library, pattern, files in _WEIGHTLESS
            if library == self._library and re.search(pattern, self.class_name)
            for file in files
        )

    @property
    def _library(self) -> str:
        return "transformers" if self.package.partition(".")[0] == "transformers" else "diffusers"

    @property
    def link(self) -> HubLink | None:
        """Where on the Hub it lies. None if the index names anything else, such as a local path."""
        repository, revision, file = self.place or "", self.revision, None
        if found := _HUB_FILE.fullmatch(repository):
            repository, revision, file = found[1], revision or found[2], found[3]
        text = f"hf://{repository}" + (f"@{revision}" if revision else "")
        # save_pretrained("out") writes "out", so a name with no owner is a folder and no repository.
        is_repository = repository.count("/") == 1 and "@" not in repository and ".." not in text
        if not (is_repository and len(text) <= pins.MAX_LINK_LENGTH and uri.is_well_formed(text)):
            return None
        if file:
            return HubLink(text, file=file) if _stays_inside(file) else None
        return HubLink(text, self.subfolder or "") if _stays_inside(self.subfolder or "") else None

    def variant_among(self, names: Collection[str], asked: str | None) -> str | None:
        """`asked` is model.variant, which wins wherever the component's files have it."""
        return asked if asked in weight_files.variants(names) else self.variant or asked


@dataclass(frozen=True)
class PipelineIndex:
    """The index that is in use."""

    file: str
    is_modular: bool  # Whether the pipeline is served as a ModularPipeline. It may have either index.
    settings: Mapping[str, Any]  # All but its components: `_class_name`, `boundary_ratio` and the like.
    entries: Mapping[str, IndexEntry]

    def folder_beside(self, name: str, names_in: NamesIn, weights: bool = True) -> str | None:
        """The folder under the index's own that holds a component, if any. "" is that folder itself.

        Without `weights`, a model's config is enough.
        """
        entry = self.entries[name]
        if entry.subfolder is None:  # As in diffusers, one that has no folder of its own lies in the root.
            return name if names_in(name) else ""
        # A model without its weights is still taken from here if it is nowhere else, and reported as such.
        link = entry.link
        weights = weights and entry.has_weights and link is not None
        named = [entry.subfolder] if _stays_inside(entry.subfolder) and self._may_use_subfolder(entry) else []
        # save_pretrained writes a folder of the component's name, even where it leaves the entry as it was.
        # But beside a standard index, or for another subfolder, that folder may hold another model.
        if not link or link.file:
            named = [*filter(None, named), name, *named]
        elif not entry.subfolder and STANDARD_INDEX not in names_in(""):
            named.append(name)
        for folder in named:
            inside = names_in(folder)
            has_weights = weight_files.candidates(inside, None, "diffusers") or weight_files.variants(inside)
            if set(entry.configs).intersection(inside) and (has_weights or not weights):
                return folder
        return None

    def links(self, names_in: NamesIn, weights: bool = True) -> dict[str, HubLink]:
        """The components that are not beside the index but in a repository that it names."""
        return {
            name: entry.link
            for name, entry in self.entries.items()
            if entry.link and self.folder_beside(name, names_in, weights) is None
        }

    def _may_use_subfolder(self, entry: IndexEntry) -> bool:
        """Two repositories may have a subfolder of one name. The one that is here is only one component's."""
        if owner := self.entries.get(entry.subfolder or ""):
            return owner.place == entry.place or not (entry.link or entry.has_weights)
        rivals = [other for other in self.entries.values() if other.subfolder == entry.subfolder]
        return all(other.place in (None, entry.place) for other in rivals if other.configs == entry.configs)

    def in_standard_form(self, names_in: NamesIn, replaced: Collection[str]) -> dict[str, Any]:
        """As in model_index.json: a component is [library, class], or [None, None] if nothing gives it."""
        return dict(self.settings) | {
            name: [entry.package, entry.class_name]
            if entry.place or name in replaced or self.folder_beside(name, names_in) is not None
            else [None, None]
            for name, entry in self.entries.items()
        }


def read(
    origin: str, names: Collection[str], fetch: Callable[[str], Path], pipeline_class: str | None
) -> PipelineIndex:
    """The index among the files of `origin`. Of two, the modular one is used only for a modular class."""
    present = [file for file in INDEXES if file in names]
    if not present:
        _refuse_custom_blocks(origin, names, fetch)
        raise no_index(origin, {name.partition("/")[0] for name in names})
    file = present[-1 if is_modular_class(pipeline_class) else 0]
    content = weight_files.read_json(fetch(file))
    if not pipeline_class and is_modular_class(content.get("_class_name")) and file != present[-1]:
        content = weight_files.read_json(fetch(file := present[-1]))
    named = pipeline_class or content.get("_class_name")
    is_modular = is_modular_class(named) or (file == MODULAR_INDEX and not pipeline_class)
    if file == MODULAR_INDEX and not is_modular:
        message = (
            f"model.pipelineClass is {pipeline_class}, which needs a {STANDARD_INDEX}, and {origin} has only "
            f"a {MODULAR_INDEX}. Remove model.pipelineClass, or set it to a modular class."
        )
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)
    if is_modular:
        _refuse_custom_blocks(origin, names, fetch)
    found = (_entry(file, name, value, is_modular) for name, value in content.items())
    entries = {entry.name: entry for entry in found if entry}
    settings = {name: value for name, value in content.items() if name not in entries}
    return PipelineIndex(file, is_modular, settings, entries)


def no_index(origin: str, top_names: Collection[str]) -> Failure:
    held = weight_files.summarize(top_names)
    message = f"{origin} has no {STANDARD_INDEX} or {MODULAR_INDEX}. It holds: {held}."
    if any(name.endswith(weight_files.SINGLE_FILE_SUFFIXES) for name in top_names):
        message += " For a checkpoint in one file, also set model.configUri to a pipeline of its kind."
    return Failure(Reason.MODEL_NOT_FOUND, message)


def _refuse_custom_blocks(origin: str, names: Collection[str], fetch: Callable[[str], Path]) -> None:
    if CUSTOM_BLOCKS in names and "auto_map" in weight_files.read_json(fetch(CUSTOM_BLOCKS)):
        message = (
            f"{origin} has custom blocks, which its {CUSTOM_BLOCKS} names. A worker runs no remote code."
        )
        raise Failure(Reason.PIPELINE_UNSUPPORTED, message)


def _entry(file: str, name: str, value: object, is_modular: bool) -> IndexEntry | None:
    if name.startswith("_") or not isinstance(value, list):
        return None
    if names_class(value):
        return IndexEntry(name, *value)
    if not (is_modular and len(value) == 3 and isinstance(spec := value[2], dict)):
        return None
    place = spec.get("pretrained_model_name_or_path") or spec.get("repo")
    fields: list[Any] = [place, spec.get("subfolder") or "", spec.get("variant"), spec.get("revision")]
    if (
        not _PLAIN_NAME.fullmatch(name)
        or name in (".", "..")
        or not all(isinstance(f, str | None) for f in fields)
    ):
        message = f"{file}: the entry {name!r} needs a plain name, and text for its repository and subfolder."
        raise Failure(Reason.CHECKPOINT_CORRUPT, message)
    place, subfolder, variant, revision = fields
    # diffusers loads the hinted class. The class that was saved says what an Auto class would choose.
    classes: list[Any] = [each for each in (spec.get("type_hint"), value[:2]) if names_class(each)]
    classes.sort(key=lambda each: bool(re.match("Auto[A-Z]", each[1])))
    package, class_name = classes[0] if classes else ("diffusers", "AutoModel")
    subfolder = subfolder.removeprefix("./").removesuffix("/")
    return IndexEntry(
        name, package, class_name, place, "" if subfolder == "." else subfolder, variant, revision
    )


def names_class(value: object) -> bool:
    """Whether a value of an index is [library, class]."""
    return isinstance(value, list) and len(value) == 2 and all(p and isinstance(p, str) for p in value)


def _stays_inside(path: str) -> bool:
    return not path or all(
        _PLAIN_NAME.fullmatch(part) and part not in (".", "..") for part in path.split("/")
    )
