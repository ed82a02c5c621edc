"""Works out which source each part of a model comes from, and which of that source's files it needs."""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from diffusion_api import uri
from diffusion_api.reasons import Failure
from diffusion_api.spec import ComponentOverride, Lora, Model
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources import (
    needed_components,
    pipeline_index,
    selection,
    weight_files,
)
from diffusion_worker.sources.base import Fetched, Folders, ModelSource, Selection
from diffusion_worker.sources.model_files import (
    ModelFiles,
    WeightsLocation,
    index_in,
    naming_unreadable_files,
)
from diffusion_worker.sources.pipeline_index import HubLink, IndexEntry, NamesIn, PipelineIndex
from diffusion_worker.sources.pipeline_layout import local_names
from diffusion_worker.sources.registry import source_for

# Fetches a selection from a source, whole or as headers.
Fetch = Callable[[ModelSource[Any], Selection], Fetched]


def gather(
    model: Model,
    folders: Folders,
    get: Fetch,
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

    with naming_unreadable_files():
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
        index = index_in(base.path, model)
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


def _has_config(path: Path) -> bool:
    return path.is_dir() or path.with_name("config.json").is_file()


def _at_its_commit(text: str, link_commits: Mapping[str, str], origin: str, revision: str | None) -> str:
    """An index that names its own repository, and no revision, means the commit that it is part of."""
    commit = revision if text == origin.partition("@")[0] else link_commits.get(text)
    return (commit and uri.parse(text).at(commit)) or text


def _linked(
    entry: IndexEntry, link: HubLink, text: str, variant: str | None, weights: bool, get: Fetch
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
    get: Fetch,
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


def gather_lora(lora: Lora, folders: Folders, get: Fetch) -> LoraFile:
    wanted = selection.lora(lora.uri, lora.weight_name)
    with _naming(f"For the LoRA {lora.name}"), naming_unreadable_files():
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
