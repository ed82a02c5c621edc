"""Fetches everything that a spec's `model` names, whole or as headers."""

from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from diffusion_api import uri
from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Lora, Model
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources import (
    cache_ledger,
    hub_download,
)
from diffusion_worker.sources.base import Fetched, Folders, ModelSource, Progress, Selection
from diffusion_worker.sources.gathering import Fetch, gather, gather_lora
from diffusion_worker.sources.model_files import (
    ModelFiles,
)
from diffusion_worker.sources.overall_progress import OverallProgress
from diffusion_worker.sources.pipeline_index import HubLink

T = TypeVar("T")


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
            return gather_lora(lora, folders, partial(whole, is_lora=True))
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
    files = gather(model, folders, whole, link_commits, expect)
    if download_count or files.linked:
        _prune(model, folders)
    return replace(
        files, loras=tuple(file for file in loras if isinstance(file, LoraFile)), missing_loras=missing
    )


def fetch_lora(lora: Lora, model: Model, folders: Folders) -> LoraFile:
    """One LoRA, for a request that names it."""
    file = gather_lora(lora, folders, partial(_making_room, model, folders, lambda _: None))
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
    return gather(model, own_notes, _header_fetcher(folders, scratch), link_commits, lambda _: None)


def sample_loras(loras: Sequence[Lora], folders: Folders, scratch: Path) -> tuple[LoraFile, ...]:
    """The LoRAs' files, to check them. Those that must be downloaded hold only their headers."""
    headers = _header_fetcher(folders, scratch / "loras")
    return _side_by_side(lambda lora: gather_lora(lora, folders, headers), loras)


def _header_fetcher(folders: Folders, scratch: Path) -> Fetch:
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
