"""Reads the first layout of the Hub cache. Nothing is downloaded into it, but what it holds still serves.

OWNER--NAME/COMMIT/…            the commit's files, and FILE.part for an unfinished one
OWNER--NAME/COMMIT.KEY.json     the sizes of the files of a finished selection, by `Selection.key`
OWNER--NAME/refs/REVISION       a commit. The revision is percent-encoded.
OWNER--NAME/lock                held during a download
"""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path
from typing import Self
from urllib.parse import quote

from diffusion_api.reasons import Failure
from diffusion_worker import file_locks
from diffusion_worker.sources import pipeline_index, selection, weight_files
from diffusion_worker.sources.hub_client import HubFile, Listing
from diffusion_worker.sources.hub_folder import RepositoryFolder, read_record


class FirstLayoutFolder(RepositoryFolder):
    """A repository's folder in the first layout."""

    @classmethod
    def of(cls, cache: Path, repo: str) -> Self:
        return cls(cache / repo.replace("/", "--"))

    def snapshot(self, commit: str) -> Path:
        return self.path / commit

    def recorded(self, commit: str, key: str) -> Listing | None:
        """The files of a finished download that has all that the selection with this key needs."""
        if (listing := self._record(commit, key)) or not key.startswith("pipeline2-"):
            return listing
        # A whole pipeline has all that one with replaced components needs. A variant holds no dash.
        variant = key.split("-")[1]
        if listing := self._record(commit, f"pipeline2-{variant}"):
            return listing
        with suppress(Failure):
            listing = self._record(commit, f"pipeline-{variant}")
            if listing and _is_whole_pipeline(variant or None, self.snapshot(commit), listing):
                return listing
        return None

    def link(self, commit: str, name: str, size: int, blob: Path) -> None:
        """Make `blob` a hard link to a file if that is here and whole, so that it is not fetched again."""
        with suppress(OSError):
            if (file := self.snapshot(commit) / name).stat().st_size == size:
                blob.parent.mkdir(parents=True, exist_ok=True)
                blob.hardlink_to(file)

    def remove_partial_files(self) -> None:
        """Nothing resumes them, unless the worker that writes them is still running."""
        with suppress(OSError):
            if partial_files := list(self.path.glob("*/**/*.part")):
                with file_locks.exclusive(self.path / "lock", wait=False):
                    for path in partial_files:
                        path.unlink(missing_ok=True)

    def _ref(self, revision: str) -> Path:
        return self.path / "refs" / quote(revision, safe="")

    def _record(self, commit: str, key: str) -> Listing:
        sizes = read_record(self.path / f"{commit}.{quote(key, safe='')}.json")
        return {name: HubFile(size) for name, size in sizes.items()}


def _is_whole_pipeline(variant: str | None, root: Path, names: Collection[str]) -> bool:
    """Whether the files that were selected under the key `pipeline-…` are all that the pipeline needs.

    That selection left out files in the root, and all but the first of a component's models. It could also
    choose the weights that were named for the wrong library.
    """
    for entry in pipeline_index.read("", names, root.joinpath, None).entries.values():
        inside = selection.names_in(f"{entry.name}/", names)
        weights = weight_files.candidates(inside, variant, entry.libraries[0])
        foreign = weights and weights[0].library not in entry.libraries
        if not inside or foreign or (entry.package == "diffusers" and entry.class_name.startswith("Multi")):
            return False
    return True
