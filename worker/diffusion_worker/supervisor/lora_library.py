"""A model's LoRAs: those that `model.loras` lists, and the files of `model.loraFolder`.

A request's name is only ever looked up among these, so it never becomes a path. The request then carries its
LoRAs' files to the rank, which needs no list of its own.
"""

import asyncio
import copy
import logging
import math
import time
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, Self

from diffusion_api import uri
from diffusion_api.reasons import Failure, Reason, describe, is_transient
from diffusion_api.spec import Lora, Model
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import LoraFile
from diffusion_worker.sources import fetcher, lora_folder
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.cache_ledger import Lease
from diffusion_worker.sources.lora_folder import FolderLora

log = logging.getLogger(__name__)
_downloads = ThreadPoolExecutor(4, "loras")  # For all models, so that no download holds up a local file.
_LISTING_SECONDS = 10  # How long a request waits for a listing, before it makes do with the last one.
_ATTEMPTS = 5  # A download may be pruned in the moment before a request holds it.


class Pace(NamedTuple):
    """How often a folder is listed, in seconds."""

    gap: float  # The least time between two listings, however many unknown names are asked for.
    lifetime: float  # How long a listing is trusted for the names that it has.


_MOUNTED, _REMOTE, _FAILING = Pace(0.1, 1), Pace(2, 5), Pace(30, 30)


class _Download(NamedTuple):
    """A LoRA in the cache. Only the requests that name it keep it there."""

    file: LoraFile
    lease: Lease  # It has ended.

    @classmethod
    def of(cls, lora: Lora, model: Model, folders: Folders) -> Self:
        lease = Lease()
        try:
            with lease.collecting():
                return cls(fetcher.fetch_lora(lora, model, folders), lease)
        finally:
            lease.end()

    def is_held_by(self, lease: Lease) -> bool:
        """Have `lease` hold it. False if it has been pruned."""
        lease.take_over(self.lease)
        return self.file.path.exists()


class _Folder:
    """The latest listing of one folder. It is listed only when somebody asks, and once for all who wait."""

    def __init__(self, text: str, folders: Folders) -> None:
        self.text, self._folders = text, folders
        self.entries: Mapping[str, FolderLora] = {}
        self.failure: Failure | None = None  # That of the latest listing.
        self._usual = self._pace = _REMOTE if uri.parse(text).is_downloaded else _MOUNTED
        self._began = self._ended = -math.inf  # Of the latest listing that has ended.
        self._listing: asyncio.Task[None] | None = None
        self._deadline = 0.0

    async def refresh(self, is_urgent: bool) -> None:
        """If it `is_urgent`, only a listing that begins after this call will do."""
        now = time.monotonic()
        if now - self._ended < self._pace.lifetime and (not is_urgent or self._pace is _FAILING):
            return
        while self._began < now:
            if not self._listing or self._listing.done():
                self._listing = asyncio.create_task(self._list())
                self._deadline = time.monotonic() + _LISTING_SECONDS
            done, _ = await asyncio.wait([self._listing], timeout=max(0, self._deadline - time.monotonic()))
            if not done or not is_urgent or self._pace is _FAILING:
                return

    async def _list(self) -> None:
        await asyncio.sleep(max(0, self._ended + self._usual.gap - time.monotonic()))
        began, failure = time.monotonic(), None
        try:
            self.entries = await asyncio.to_thread(lora_folder.list_loras, self.text, self._folders)
        except Exception as error:
            failure = (
                error if isinstance(error, Failure) else Failure(Reason.DOWNLOAD_FAILED, describe(error))
            )
            if not is_transient(failure.reason):
                self.entries = {}
            if str(failure) != str(self.failure):
                log.warning("Listing the LoRAs failed. %s", failure)
        self._pace = _FAILING if failure and self._usual is _REMOTE else self._usual
        self.failure, self._began, self._ended = failure, began, time.monotonic()


class LoraLibrary:
    """Knows one model's LoRAs, and fetches each at its first use. Its state lives on the event loop."""

    def __init__(self, model: Model, folders: Folders) -> None:
        self._folders = folders
        self._folder: _Folder | None = None
        self._fetched: dict[str, tuple[object, asyncio.Future[_Download]]] = {}  # By name, with what it was.
        self._take(model)

    def changed(self, model: Model) -> Self:
        """The library after a live change. It shares what has been listed and fetched with this one."""
        library = copy.copy(self)
        library._take(model)
        return library

    def _take(self, model: Model) -> None:
        self._model, self._listed = model, {lora.name: lora for lora in model.loras}
        if model.lora_folder != (self._folder and self._folder.text):
            self._folder = _Folder(model.lora_folder, self._folders) if model.lora_folder else None

    @property
    def loras(self) -> list[Lora]:
        """The listed ones, and then the folder's as of its latest listing. A listed name hides a file's."""
        found = self._folder.entries if self._folder else {}
        return [*self._listed.values(), *(e.lora for name, e in found.items() if name not in self._listed)]

    async def refresh(self, names: Collection[str] | None = None) -> None:
        """Bring `loras` up to date, as far as these names need that. None stands for all of them.

        Raises a RequestError if the folder cannot be listed, and a name is unknown.
        """
        if not (folder := self._folder):
            return
        if names is None:
            await folder.refresh(is_urgent=not uri.parse(folder.text).is_downloaded)
        elif wanted := {lora_folder.name_of(name) for name in names} - self._listed.keys():
            await folder.refresh(is_urgent=not wanted <= folder.entries.keys())
            if folder.failure and not wanted <= folder.entries.keys():
                raise _refusal(
                    "a LoRA that is not in model.loras, and model.loraFolder cannot be listed", folder.failure
                )

    async def fetch(self, loras: Sequence[Lora], lease: Lease) -> tuple[LoraFile, ...]:
        """The files of some of `loras`, held by `lease`. Raises a RequestError for one that cannot be had."""
        return tuple(await asyncio.gather(*(self._file_or_refusal(lora, lease) for lora in loras)))

    async def _file_or_refusal(self, lora: Lora, lease: Lease) -> LoraFile:
        try:
            return await self._file(lora, lease)
        except Failure as failure:
            log.warning("A request's LoRA cannot be fetched. %s", failure)
            raise _refusal(f"'{lora.name}', whose file cannot be fetched", failure) from None

    async def _file(self, lora: Lora, lease: Lease) -> LoraFile:
        if not uri.parse(lora.uri).is_downloaded:  # Its path may lead elsewhere by now.
            return await asyncio.to_thread(fetcher.fetch_lora, lora, self._model, self._folders)
        for _ in range(_ATTEMPTS):
            download = await asyncio.shield(self._download(lora))
            if await asyncio.to_thread(download.is_held_by, lease):
                return download.file._replace(component=lora.component)
        raise Failure(Reason.DOWNLOAD_FAILED, f"The LoRA {lora.name} keeps being removed from the cache.")

    def _download(self, lora: Lora) -> asyncio.Future[_Download]:
        found = self._folder.entries.get(lora.name) if self._folder else None
        version = (found.version if found and found.lora == lora else None) or (lora.uri, lora.weight_name)
        earlier, download = self._fetched.get(lora.name, (None, None))
        if not download or earlier != version or (download.done() and not _is_here(download)):
            download = asyncio.wrap_future(_downloads.submit(_Download.of, lora, self._model, self._folders))
            self._fetched[lora.name] = version, download
        return download


def _is_here(download: asyncio.Future[_Download]) -> bool:
    return not download.exception() and download.result().file.path.exists()


def _refusal(what: str, failure: Failure) -> RequestError:
    """The failure's own message may name paths and what lies in them, so only the log has it."""
    may_pass, code = is_transient(failure.reason), failure.reason.value
    advice = "Try again later." if may_pass else "The worker's log has the cause."
    return RequestError(503 if may_pass else 400, f"lora names {what} ({code}). {advice}", "lora", code)
