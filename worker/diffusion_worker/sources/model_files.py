"""Fetches everything that a spec's `model` names, each part from its own source."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import copy_context
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from diffusion_api import uri
from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import ComponentOverride, Lora, Model
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources import (
    cache_ledger,
    hub_download,
    needed_components,
    pipeline_index,
    selection,
    weight_files,
)
from diffusion_worker.sources.base import Fetched, Folders, ModelSource, Progress, Selection
from diffusion_worker.sources.overall_progress import OverallProgress
from diffusion_worker.sources.pipeline_index import HubLink, IndexEntry, NamesIn, PipelineIndex
from diffusion_worker.sources.pipeline_layout import PipelineLayout, local_names
from diffusion_worker.sources.registry import source_for

T = TypeVar("T")
# Fetches a selection from a source, whole or as headers.
_Fetch = Callable[[ModelSource[Any], Selection], Fetched]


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
        with _naming_unreadable_files():
            index = _index_in(self.root, model)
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


def fetch(
    model: Model,
    folders: Folders,
    progress: Progress,
    link_commits: Mapping[str, str] = {},
    on_unpinned: Callable[[], object] = lambda: None,
) -> ModelFiles:
    """Everything, whole. What is in the cache is kept from pruning: see `cache_ledger.hold`.

    `link_commits` pins the repositories that a modular index names. If it lacks one, `on_unpinned` is
    called as soon as that is known.
    """
    lora_count = sum(uri.parse(lora.uri).is_downloaded for lora in model.loras)
    download_count = sum(uri.parse(text).is_downloaded for text in model.fixed_uris)
    overall = OverallProgress(progress, download_count - lora_count, lora_count)
    notes: dict[str, Any] = {}

    def whole(source: ModelSource[Any], wanted: Selection, is_lora: bool = False) -> Fetched:
        if not source.uri.is_downloaded:
            return source.fetch(wanted, folders, progress)
        advance = partial(overall.advance, object(), is_lora)
        found = _making_room(model, folders, advance, source.sharing(notes), wanted)
        advance(100)
        return found

    def lora_or_failure(lora: Lora) -> LoraFile | Failure:
        try:
            return _lora(lora, folders, partial(whole, is_lora=True))
        except Failure as failure:
            if lora.default:
                raise
            return failure

    def expect(links: Collection[HubLink]) -> None:
        overall.expect_linked(len(links))
        if any(link.uri not in link_commits for link in links):
            on_unpinned()

    hub_download.remove_partial_files(folders.cache)
    loras = _side_by_side(lora_or_failure, model.loras)
    missing = {
        lora.name: why for lora, why in zip(model.loras, loras, strict=True) if isinstance(why, Failure)
    }
    files = _gather(model, folders, whole, link_commits, expect)
    if download_count or files.linked:
        _prune(model, folders)
    return replace(
        files, loras=tuple(file for file in loras if isinstance(file, LoraFile)), missing_loras=missing
    )


def fetch_lora(lora: Lora, model: Model, folders: Folders) -> LoraFile:
    """One LoRA, for a request that names it."""
    file = _lora(lora, folders, partial(_making_room, model, folders, lambda _: None))
    if uri.parse(lora.uri).is_downloaded:
        _prune(model, folders)
    return file


def _making_room(
    model: Model, folders: Folders, progress: Progress, source: ModelSource[Any], wanted: Selection
) -> Fetched:
    while True:
        try:
            return source.fetch(wanted, folders, progress)
        except Failure as failure:
            may_prune = failure.reason == Reason.DISK_FULL and model.cache_max_size is not None
            if not (may_prune and cache_ledger.prune_one(folders.cache)):
                raise


def _prune(model: Model, folders: Folders) -> None:
    if model.cache_max_size is not None:
        cache_ledger.prune(folders.cache, int(quantity(model.cache_max_size)))


def fetch_headers(
    model: Model, folders: Folders, scratch: Path, link_commits: Mapping[str, str] = {}
) -> ModelFiles:
    """Enough to plan from, with no weights downloaded. LoRAs are left out."""
    own_notes = replace(folders, cache=scratch / "cache")  # The real cache may be another user's to fill.
    return _gather(model, own_notes, _header_fetcher(folders, scratch), link_commits, lambda _: None)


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


def sample_loras(loras: Sequence[Lora], folders: Folders, scratch: Path) -> tuple[LoraFile, ...]:
    """The LoRAs' files, to check them. Those that must be downloaded hold only their headers."""
    headers = _header_fetcher(folders, scratch / "loras")
    return _side_by_side(lambda lora: _lora(lora, folders, headers), loras)


def _header_fetcher(folders: Folders, scratch: Path) -> _Fetch:
    numbers = count()
    notes: dict[str, Any] = {}

    def headers(source: ModelSource[Any], wanted: Selection) -> Fetched:
        return source.sharing(notes).fetch_headers(wanted, folders, scratch / str(next(numbers)))

    return headers


def _side_by_side(get: Callable[[Lora], T], loras: Sequence[Lora]) -> tuple[T, ...]:
    """A LoRA is small, so most of its time goes in waiting for answers."""
    with ThreadPoolExecutor(8, "loras") as pool:
        fetches = [pool.submit(copy_context().run, get, lora) for lora in loras]  # The context has the lease.
        try:
            return tuple(fetch.result() for fetch in fetches)
        finally:
            pool.shutdown(cancel_futures=True)


def _gather(
    model: Model,
    folders: Folders,
    get: _Fetch,
    link_commits: Mapping[str, str],
    expect: Callable[[Collection[HubLink]], None],
) -> ModelFiles:
    """All but the LoRAs. `expect` is told which links will be fetched, before any weights if it can be."""
    replaced = {name: override for name, override in model.components.items() if override.uri}

    def needed(index: PipelineIndex, names_in: NamesIn) -> Collection[str]:
        used = needed_components.find(index.in_standard_form(names_in, replaced), model, folders.cache)
        links = index.links(names_in, weights=not model.config_uri)
        expect([link for name, link in links.items() if name in used and name not in replaced])
        return used

    with _naming_unreadable_files():
        checkpoint = None
        if model.config_uri:
            wanted = selection.one_file(model.uri, model.weight_name, weight_files.SINGLE_FILE_SUFFIXES)
            found = get(source := source_for(model.uri), wanted)
            path = _chosen_file(source, found, wanted, folders)
            checkpoint = WeightsLocation(path, found.revision, found.headers_only)
        origin = model.config_uri or model.uri
        base = get(source_for(origin), selection.pipeline(origin, model, needed))
        if base.path.is_file():
            raise pipeline_index.no_index(origin, [base.path.name])
        index = _index_in(base.path, model)
        components = {
            name: _component(name, override, index, model.variant, folders, get)
            for name, override in replaced.items()
        }
        names_in, linked = partial(local_names, base.path), {}
        links = index.links(names_in, weights=not checkpoint)
        # Of a component that the spec replaces, only a single file may still need the base's config.
        for name, own in components.items():
            if name in links and (
                _has_config(own.path) or links[name].file or name not in index.links(names_in, False)
            ):
                del links[name]
        links = (
            {name: links[name] for name in sorted(links.keys() & needed(index, names_in))} if links else {}
        )
        expect(links.values())
        for name, link in links.items():
            text = _at_its_commit(link.uri, link_commits, origin, base.revision)
            weights = not checkpoint and name not in components
            linked[name] = _linked(index.entries[name], link, text, model.variant, weights, get)
    revision = checkpoint.revision if checkpoint else base.revision
    return ModelFiles(
        base.path, revision, (), base.headers_only, folders.claims, checkpoint, components, linked=linked
    )


def _index_in(root: Path, model: Model) -> PipelineIndex:
    origin = model.config_uri or model.uri
    return pipeline_index.read(origin, local_names(root, ""), root.joinpath, model.pipeline_class)


def _has_config(path: Path) -> bool:
    return path.is_dir() or path.with_name("config.json").is_file()


def _at_its_commit(text: str, link_commits: Mapping[str, str], origin: str, revision: str | None) -> str:
    """An index that names its own repository, and no revision, means the commit that it is part of."""
    commit = revision if text == origin.partition("@")[0] else link_commits.get(text)
    return (commit and uri.parse(text).at(commit)) or text


def _linked(
    entry: IndexEntry, link: HubLink, text: str, variant: str | None, weights: bool, get: _Fetch
) -> WeightsLocation:
    name = entry.name
    if link.file and weights:
        wanted = selection.component(text, name, link.file, variant)
    else:
        folder = link.file.rpartition("/")[0] if link.file else link.subfolder
        wanted = selection.part(text, entry, [folder], variant, weights)
    fix = f" To take it from elsewhere, set model.components.{name}.uri."
    with _naming(f"The index takes {name} from {link.uri}", name, fix):
        found = get(source_for(text), wanted)
    assert found.names
    first = found.path / found.names[0]
    path = first.parent if first.suffix == ".json" else first
    return WeightsLocation(path, found.revision, found.headers_only, link)


def _component(
    name: str,
    override: ComponentOverride,
    index: PipelineIndex,
    variant: str | None,
    folders: Folders,
    get: _Fetch,
) -> WeightsLocation:
    assert override.uri
    entry = index.entries.get(name)
    if index.is_modular and entry and not entry.has_weights:
        places = [override.weight_name] if override.weight_name else [name, ""]
        wanted = selection.part(override.uri, entry, places, None)
    else:
        wanted = selection.component(override.uri, name, override.weight_name, variant)
    with _naming(f"model.components.{name}", name):
        found = get(source := source_for(override.uri), wanted)
        path = _chosen_file(source, found, wanted, folders)
    # A selection starts with the one file, or with the config of a component's folder.
    return WeightsLocation(
        path.parent if path.suffix == ".json" else path, found.revision, found.headers_only
    )


def _lora(lora: Lora, folders: Folders, get: _Fetch) -> LoraFile:
    wanted = selection.lora(lora.uri, lora.weight_name)
    with _naming(f"For the LoRA {lora.name}"), _naming_unreadable_files():
        source = source_for(lora.uri)
        return LoraFile(lora.name, _chosen_file(source, get(source, wanted), wanted, folders), lora.component)


def _chosen_file(source: ModelSource[Any], found: Fetched, wanted: Selection, folders: Folders) -> Path:
    """The first file of a selection, or the file that the URI itself names."""
    if found.path.is_file():
        return found.path
    names = selection.names_under(found.path) if found.names is None else found.names
    path = found.path / wanted.choose(names, found.path.joinpath)[0]
    source.check_inside(path, folders)
    return path


@contextmanager
def _naming(subject: str, component: str | None = None, fix: str = "") -> Iterator[None]:
    """Say in a Failure which part of the model it concerns."""
    try:
        yield
    except Failure as failure:
        raise Failure(failure.reason, f"{subject}: {failure.message}{fix}", component) from None


@contextmanager
def _naming_unreadable_files() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise weight_files.unreadable(error, str(error.filename)) from error
