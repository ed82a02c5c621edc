"""Which of the files under a URI are needed. It works on names, and reads only small JSON files."""

import hashlib
import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import astuple
from functools import partial
from itertools import product
from pathlib import Path, PurePosixPath

from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model
from diffusion_worker.sources import pipeline_index, weight_files
from diffusion_worker.sources.base import Selection
from diffusion_worker.sources.pipeline_index import IndexEntry, NamesIn, PipelineIndex

# The file types of configs, tokenizers and processors. Code is never fetched.
_SUPPORT_FILES = (".json", ".txt", ".model", ".jinja", ".tiktoken", ".spm")
Needed = Callable[[PipelineIndex, NamesIn], Collection[str]]  # Gives the components that will be loaded.
PEFT_WEIGHTS, PEFT_CONFIG = "adapter_model.safetensors", "adapter_config.json"


def pipeline(origin: str, model: Model, needed: Needed | None = None) -> Selection:
    """A pipeline's configs, and the weights of those components that do not come from elsewhere.

    Of a modular pipeline's components, only those that are `needed` are chosen.
    """
    replaced = {name for name, override in model.components.items() if override.uri}

    def choose(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
        index = pipeline_index.read(origin, names, fetch, model.pipeline_class)
        names_in_folder = partial(_names_in_folder, names)
        used = needed(index, names_in_folder) if needed and index.is_modular else index.entries
        weighted = set() if model.config_uri else set(used) - replaced - index.links(names_in_folder).keys()
        # A later start reads these again, to tell which index is in use.
        read = [*pipeline_index.INDEXES, pipeline_index.CUSTOM_BLOCKS] if index.is_modular else [index.file]
        chosen = [file for file in read if file in names]
        for name, entry in index.entries.items():
            for prefix in _prefixes(index, name, names) if name in used else ():
                chosen += _files_of(entry, prefix, model.variant, name in weighted, names, fetch)
        return list(dict.fromkeys(chosen))

    # The key of a whole pipeline is stored in caches: see `hub_first_layout.py`.
    key = f"pipeline2-{model.variant or ''}" + "".join(f"-{name}" for name in sorted(replaced))
    key = "configs" if model.config_uri else key
    if model.asks_for_modular:
        key += "+" + _short([model.pipeline_class, sorted(model.workflows)])
    return Selection(key, choose)


def part(
    origin: str, entry: IndexEntry, folders: Sequence[str], variant: str | None, weights: bool = True
) -> Selection:
    """A modular pipeline's component, in the first of `folders` that has it. Its config is chosen first."""

    def choose(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
        prefixes = [f"{folder}/" if folder else "" for folder in folders]
        for prefix, config in product(prefixes, entry.configs):
            if prefix + config in names:
                files = _files_of(entry, prefix, variant, weights, names, fetch)
                return list(dict.fromkeys([prefix + config, *files]))
        places = " or ".join(prefix or "its top folder" for prefix in prefixes)
        message = f"{origin} has no {entry.configs[0]} in {places}, so it holds no {entry.class_name} there."
        raise Failure(Reason.CHECKPOINT_FILE_MISSING, message, entry.name)

    return Selection(f"part-{_short([astuple(entry), folders, variant, weights])}", choose)


def _short(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:16]


def one_file(origin: str, weight_name: str | None, suffixes: tuple[str, ...]) -> Selection:
    """The file of that name, or else the only one of its kind in the top folder."""
    return Selection(
        f"file-{weight_name or ''}", lambda names, _: [_one(origin, weight_name, suffixes, names)]
    )


def lora(origin: str, weight_name: str | None) -> Selection:
    """The LoRA's file. If peft saved it, its alpha is in a config beside it."""

    def choose(names: Collection[str], _: Callable[[str], Path]) -> list[str]:
        file = PurePosixPath(_one(origin, weight_name, (".safetensors",), names))
        config = str(file.with_name(PEFT_CONFIG))
        return [str(file), config] if file.name == PEFT_WEIGHTS and config in names else [str(file)]

    beside = (PEFT_CONFIG,) if origin.endswith(PEFT_WEIGHTS) else ()
    return Selection(f"lora-{weight_name or ''}", choose, beside)


def component(origin: str, name: str, weight_name: str | None, variant: str | None) -> Selection:
    """One model. The choice starts with the config.json of its folder, or with its single file."""

    def choose(names: Collection[str], fetch: Callable[[str], Path]) -> list[str]:
        for prefix in [f"{weight_name}/"] if weight_name else [f"{name}/", ""]:
            inside, config = names_in(prefix, names), f"{prefix}config.json"
            if config in names and (
                weight_files.candidates(inside, variant, "diffusers") or weight_files.variants(inside)
            ):
                entry = IndexEntry(name, "", "")
                return list(
                    dict.fromkeys(
                        [config, *(prefix + n for n in _needed(entry, prefix, variant, names, fetch))]
                    )
                )
        file = _one(origin, weight_name, weight_files.SINGLE_FILE_SUFFIXES, names)
        beside = str(PurePosixPath(file).with_name("config.json"))
        return [file, beside] if beside in names else [file]

    return Selection(f"component-{name}-{variant or ''}-{weight_name or ''}", choose, ("config.json",))


def names_under(folder: Path) -> Collection[str]:
    """The relative paths of a local folder's files. Asking for one of them does not list the others."""
    return _LocalNames(folder)


class _LocalNames(Collection[str]):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, name: object) -> bool:
        return (self._folder / str(name)).is_file()

    def __iter__(self) -> Iterator[str]:
        for parent, folders, files in os.walk(self._folder):
            folders[:] = [name for name in folders if not name.startswith(".")]
            yield from (str(Path(parent, name).relative_to(self._folder)) for name in files)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def _one(origin: str, weight_name: str | None, suffixes: tuple[str, ...], names: Collection[str]) -> str:
    if weight_name is not None and weight_name in names:
        return weight_name
    offered = [name for name in names if name.endswith(suffixes)]
    at_top = [name for name in offered if "/" not in name]
    if weight_name or len(at_top) != 1:
        message = f"weightName must pick one file of {origin}: {weight_files.summarize(offered)}."
        raise Failure(Reason.MODEL_NOT_FOUND, message)
    return at_top[0]


def _prefixes(index: PipelineIndex, name: str, names: Collection[str]) -> list[str]:
    """The folders that hold a component beside the index. Only one that holds several models has several."""
    folder = index.folder_beside(name, partial(_names_in_folder, names), weights=False)
    if not folder:
        return [] if folder is None else [""]
    others = {other.partition("/")[0] for other in names if "/" in other} - index.entries.keys()
    return [f"{member}/" for member in weight_files.member_folders(folder, others)]


def _files_of(
    entry: IndexEntry,
    prefix: str,
    variant: str | None,
    weights: bool,
    names: Collection[str],
    fetch: Callable[[str], Path],
) -> list[str]:
    variant = entry.variant_among(names_in(prefix, names), variant)
    whole = weights and entry.has_weights
    return [
        prefix + n
        for n in (_needed(entry, prefix, variant, names, fetch) if whole else _configs(prefix, names))
    ]


def _names_in_folder(names: Collection[str], folder: str) -> list[str]:
    return names_in(f"{folder}/" if folder else "", names)


def names_in(prefix: str, names: Collection[str]) -> list[str]:
    return [
        name.removeprefix(prefix) for name in names if name.startswith(prefix) and (prefix or "/" not in name)
    ]


def _configs(prefix: str, names: Collection[str]) -> list[str]:
    return [
        name for name in names_in(prefix, names) if name.endswith(_SUPPORT_FILES) and ".index." not in name
    ]


def _needed(
    entry: IndexEntry, prefix: str, variant: str | None, names: Collection[str], fetch: Callable[[str], Path]
) -> Iterator[str]:
    inside = names_in(prefix, names)
    yield from _configs(prefix, names)
    for library in entry.libraries:
        if best := next(iter(weight_files.candidates(inside, variant, library)), None):
            shards = weight_files.shards(fetch(prefix + best.name), entry.name) if best.is_index else []
            yield from (best.name, *(shard for shard in shards if shard in inside))
        elif offered := weight_files.variants(inside):
            message = f"{entry.name}/ has weights only in the variants: {', '.join(offered)}."
            raise Failure(Reason.CHECKPOINT_FILE_MISSING, message, entry.name)
