"""Fetches from the Hub only the files that are needed, at one commit, into a cache that pods may share.

huggingface_hub lists and authenticates. The download is ours, because the library's starts a file afresh
after a kill. Under the cache's folder for a repository lie:

    COMMIT/…             the files; NAME.part while incomplete
    COMMIT.WHAT.json     the names of a finished selection, which is what lets a pod start without the Hub
    refs/REVISION        the commit that a branch or tag last had
    lock                 held while anything is written
"""

import errno
import fcntl
import hashlib
import json
import os
import re
import shutil
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from urllib.parse import quote

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.hf_api import RepoFile
from huggingface_hub.utils import build_hf_headers, get_session, hf_raise_for_status  # type: ignore[attr-defined]

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.uri import HubModel

_TIMEOUT = 30
_ATTEMPTS = 3
_SYNC_BYTES = 64 * 2**20  # Unwritten pages cannot be reclaimed, and count against the pod's memory.

Progress = Callable[[int], None]  # Takes a percentage.
# Chooses among a repository's file names. It may fetch small files to read them.
Selection = Callable[[Collection[str], Callable[[str], Path]], list[str]]


def fetch(
    model: HubModel, cache: Path, what: str, select: Selection, progress: Progress
) -> tuple[Path, list[str]]:
    """The folder of the commit, and the selected names in it. `what` tells selections apart."""
    repository = _Repository(model, cache / model.repo.replace("/", "--"), quote(what, safe=""))
    if re.fullmatch("[0-9a-f]{40}", model.revision or "") and (cached := repository.cached()):
        return cached
    try:
        return repository.update(select, progress)
    except Failure:
        raise
    except Exception as error:
        failure = _explain(error, model)
        if failure.reason in (Reason.DOWNLOAD_FAILED, Reason.RATE_LIMITED) and (
            cached := repository.cached()
        ):
            return cached
        raise failure from None  # The library's error holds the request, and with it the token.


class _Repository:
    def __init__(self, model: HubModel, folder: Path, what: str) -> None:
        self._repo, self._revision, self._folder, self._what = (
            model.repo,
            model.revision or "main",
            folder,
            what,
        )
        self._ref = folder / "refs" / quote(self._revision, safe="")

    def cached(self) -> tuple[Path, list[str]] | None:
        try:
            commit = self._ref.read_text() if self._ref.exists() else self._revision
            sizes = json.loads((self._folder / f"{commit}.{self._what}.json").read_text())
            whole = all((self._folder / commit / name).stat().st_size == size for name, size in sizes.items())
        except (OSError, ValueError):
            return None
        return (self._folder / commit, list(sizes)) if whole else None

    def update(self, select: Selection, progress: Progress) -> tuple[Path, list[str]]:
        api = huggingface_hub.HfApi()
        commit = str(api.model_info(self._repo, revision=self._revision, timeout=_TIMEOUT).sha)
        if not re.fullmatch("[0-9a-f]{40}", commit):
            raise ValueError(f"the Hub gave {commit!r} as a commit")
        tree = api.list_repo_tree(self._repo, revision=commit, recursive=True)
        listed = {file.path: file for file in tree if isinstance(file, RepoFile) and _stays_inside(file.path)}
        root = self._folder / commit
        with self._locked():
            names = select(listed, lambda name: self._download(listed[name], root, lambda _: None))
            self._download_all([listed[name] for name in names], root, progress)
            _publish(
                self._folder / f"{commit}.{self._what}.json", json.dumps({n: listed[n].size for n in names})
            )
            _publish(self._ref, commit)
        return root, names

    @contextmanager
    def _locked(self) -> Iterator[None]:
        self._ref.parent.mkdir(parents=True, exist_ok=True)
        with (self._folder / "lock").open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # It ends with its holder, so a killed pod leaves none.
            yield

    def _download_all(self, wanted: list[RepoFile], root: Path, progress: Progress) -> None:
        done = {f.path: max(_size(root / f.path), _size(root / f"{f.path}.part")) for f in wanted}
        total = sum(file.size for file in wanted)
        if (needed := total - sum(done.values())) > (free := shutil.disk_usage(self._folder).free):
            raise Failure(Reason.DISK_FULL, f"{self._repo} needs {needed} more bytes, and {free} are free.")

        def download(file: RepoFile) -> None:
            def advance(size: int) -> None:
                done[file.path] = size
                progress(100 * sum(done.values()) // max(total, 1))

            self._download(file, root, advance)

        with ThreadPoolExecutor(4, "download") as pool:
            list(pool.map(download, wanted))

    def _download(self, file: RepoFile, root: Path, advance: Callable[[int], None]) -> Path:
        target, part = root / file.path, root / f"{file.path}.part"
        if target.exists() and _size(target) == file.size:
            return target
        target.parent.mkdir(parents=True, exist_ok=True)
        url = huggingface_hub.hf_hub_url(self._repo, file.path, revision=root.name)
        part.touch()
        failures = 0
        while (had := _size(part)) < file.size:
            try:
                _append(url, part, advance)
                if _size(part) == had:
                    raise ConnectionError(f"{file.path} ends at {had} of {file.size} bytes")
            except Exception as error:
                failures = 1 if _size(part) > had else failures + 1
                if (
                    failures == _ATTEMPTS
                    or _explain(error, HubModel("", None)).reason != Reason.DOWNLOAD_FAILED
                ):
                    raise
                time.sleep(failures / 2)
        with part.open("rb") as written:
            sound = not file.lfs or hashlib.file_digest(written, "sha256").hexdigest() == file.lfs.sha256
        if not sound or _size(part) != file.size:
            part.unlink()
            raise ConnectionError(f"{file.path} arrived damaged, and was discarded")
        return part.replace(target)


def _append(url: str, part: Path, advance: Callable[[int], None]) -> None:
    start = _size(part)
    headers = build_hf_headers() | (
        {"Range": f"bytes={start}-", "Accept-Encoding": "identity"} if start else {}
    )
    with get_session().stream(
        "GET", url, headers=headers, timeout=_TIMEOUT, follow_redirects=True
    ) as response:
        hf_raise_for_status(response)
        with part.open("ab" if response.status_code == 206 else "wb") as file:
            synced = file.tell()
            for chunk in response.iter_bytes():
                file.write(chunk)
                advance(file.tell())
                if file.tell() - synced >= _SYNC_BYTES:
                    os.fsync(file)
                    synced = file.tell()
            file.flush()
            os.fsync(file)


def _explain(error: Exception, model: HubModel) -> Failure:
    status = getattr(getattr(error, "response", None), "status_code", None)
    token = "with the token" if huggingface_hub.get_token() else "without a token"
    if isinstance(error, errors.GatedRepoError):
        return Failure(Reason.MODEL_ACCESS_DENIED, f"{model.repo} is gated, and closed to us {token}.")
    if isinstance(error, errors.RevisionNotFoundError):
        return Failure(Reason.MODEL_NOT_FOUND, f"{model.repo} has no revision {model.revision}.")
    if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError) or status == 404:
        return Failure(Reason.MODEL_NOT_FOUND, f"The Hub shows no {model.repo} {token}. It may be private.")
    if status in (401, 403):
        return Failure(Reason.MODEL_ACCESS_DENIED, f"The Hub answered {status} for {model.repo} {token}.")
    if status == 429:
        return Failure(Reason.RATE_LIMITED, f"The Hub answered 429 for {model.repo} {token}.")
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
        return Failure(Reason.DISK_FULL, f"The disk filled up while fetching {model.repo}.")
    # A protocol error may quote the header that holds the token.
    cause = f"status {status}" if status else re.sub("Bearer .*", "Bearer …", describe(error))
    return Failure(Reason.DOWNLOAD_FAILED, f"Fetching {model.repo} failed: {cause}.")


def _stays_inside(name: str) -> bool:
    return not name.startswith("/") and ".." not in PurePosixPath(name).parts


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def _publish(path: Path, text: str) -> None:
    draft = path.with_name(f"{path.name}.part")
    draft.write_text(text)
    draft.replace(path)
