"""The source for `hf://`: a repository on the Hugging Face Hub."""

import logging
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path

import huggingface_hub

from diffusion_api.reasons import Failure, Reason
from diffusion_api.uri import HubModel
from diffusion_worker.sources import headers, hub_client, hub_download
from diffusion_worker.sources.base import Fetched, Folders, ListedFile, ModelSource, Progress, Selection
from diffusion_worker.sources.hub_cache import CachedRepository
from diffusion_worker.sources.weight_files import summarize

log = logging.getLogger(__name__)
# After one of these failures, files that are already in the cache can still serve.
_CACHE_MAY_SERVE = (*hub_client.UNAVAILABLE, Reason.CACHE_NOT_WRITABLE)


class HubSource(ModelSource[HubModel]):
    """Downloads only the files that are needed, all at one commit, into a cache that pods may share."""

    def fetch(self, selection: Selection, folders: Folders, progress: Progress) -> Fetched:
        """A branch or tag is looked up at each start. If that fails, its last cached commit serves."""
        repository, revision = CachedRepository(folders.cache, self.uri.repo), self.uri.revision or "main"
        if not self.uri.revision_can_move and (found := repository.take(revision, selection)):
            return found
        try:
            with hub_client.as_hub_failure(self.uri):
                found = self._update(repository, selection, progress)
        except Failure as failure:
            if failure.reason not in _CACHE_MAY_SERVE:
                raise
            repository.lacking = []
            if found := repository.take(revision, selection) or repository.take_unlisted(revision, selection):
                log.warning("Using the cached commit %s of %s. %s", found.revision, self.text, failure)
                return found
            if not repository.lacking:
                raise
            message = f"{failure.message} The cache lacks {summarize(repository.lacking)}."
            raise Failure(failure.reason, message) from None
        repository.keep_ref(revision, found)
        return found

    def list_files(self, folders: Folders) -> Mapping[str, ListedFile]:
        """While the Hub is down, these are the files of the last cached commit."""
        repository, revision = CachedRepository(folders.cache, self.uri.repo), self.uri.revision or "main"
        try:
            commit = self._lookups.commit(self.uri, hurried=True) if self.uri.revision_can_move else revision
            listing = repository.own_listing(commit) or self._lookups.listing(self.uri, commit, hurried=True)
        except Failure as failure:
            if failure.reason not in hub_client.UNAVAILABLE or not (
                last := repository.last_listing(revision)
            ):
                raise
            commit, listing = last
        else:
            with suppress(OSError):  # A read-only cache still serves.
                repository.keep_listed_commit(revision, commit, listing)
        is_masked, text = hub_client.is_masked(listing), self.uri.at(commit)
        return {
            name: ListedFile(text, name, None if is_masked else file.blob)
            for name, file in listing.items()
            if "/" not in name
        }

    def fetch_headers(self, selection: Selection, folders: Folders, scratch: Path) -> Fetched:
        def create(name: str) -> Path:
            if headers.holds_weights(name):
                first_bytes = partial(hub_client.first_bytes, self.uri.repo, commit, name)
                return headers.write_sparse(scratch / name, listing[name].size, first_bytes)
            if not (scratch / name).exists():
                download = partial(huggingface_hub.hf_hub_download, self.uri.repo, name, revision=commit)
                hub_client.retrying(lambda: download(local_dir=scratch, tqdm_class=hub_download.SILENT))
            return scratch / name

        commit = self.current_revision()
        listing = self._lookups.listing(self.uri, commit)
        with hub_client.as_hub_failure(self.uri), ThreadPoolExecutor(8, "headers") as pool:
            list(pool.map(create, names := selection.choose(listing, create)))
        return Fetched(scratch, tuple(names), commit, headers_only=True)

    def current_revision(self) -> str:
        return self._lookups.commit(self.uri)

    @property
    def _lookups(self) -> hub_client.Lookups:
        lookups: hub_client.Lookups = self.notes.setdefault("hub", hub_client.Lookups())
        return lookups

    def _update(self, repository: CachedRepository, wanted: Selection, progress: Progress) -> Fetched:
        """The selected files at the commit that the Hub gives now."""
        hurried = repository.find(self.uri.revision or "main", wanted) is not None
        commit = self._lookups.commit(self.uri, hurried)
        if found := repository.take(commit, wanted):
            return found
        listing = repository.own_listing(commit) or self._lookups.listing(self.uri, commit, hurried)
        if hub_client.is_masked(listing):  # Its sizes are true, so files that another tool cached can serve.
            sizes = {name: hub_client.HubFile(file.size) for name, file in listing.items()}
            if found := repository.take(commit, wanted, sizes):
                return found
            raise hub_client.closed(self.uri)
        if found := repository.take(commit, wanted, listing):
            with suppress(OSError):  # A read-only cache still serves.
                repository.keep_listing(commit, listing)
            return found
        return hub_download.download(repository, commit, listing, wanted, progress)
