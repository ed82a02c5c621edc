"""The sources whose files are already on this machine: `file://` and `pvc://`."""

import os
from abc import abstractmethod
from collections.abc import Mapping
from pathlib import Path

from diffusion_api.reasons import Failure, Reason
from diffusion_api.uri import LocalModel, PvcModel
from diffusion_worker.sources.base import Fetched, Folders, ListedFile, ModelSource, Progress, Selection, U
from diffusion_worker.sources.weight_files import summarize


class _MountedSource(ModelSource[U]):
    @abstractmethod
    def _path(self, folders: Folders) -> Path: ...

    def fetch(self, selection: Selection, folders: Folders, progress: Progress) -> Fetched:
        return Fetched(self._existing(folders))

    def list_files(self, folders: Folders) -> Mapping[str, ListedFile]:
        if not (path := self._existing(folders)).is_dir():
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.text} is a file. Name its folder.")
        _, _, names = next(os.walk(path, onerror=_raise))
        return {name: ListedFile(f"{self.text.removesuffix('/')}/{name}") for name in names}

    def _existing(self, folders: Folders) -> Path:
        path = self._path(folders)
        if not path.exists():
            nearest = next(parent for parent in path.parents if parent.is_dir())
            beside = summarize(_names_in(nearest))
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.text} does not exist. {nearest} holds: {beside}.")
        return path


class FileSource(_MountedSource[LocalModel]):
    """A path in the worker's image, or in a volume from `podTemplate`."""

    def _path(self, folders: Folders) -> Path:
        return Path(self.uri.path)


class PvcSource(_MountedSource[PvcModel]):
    """A path on a PVC that the operator has mounted."""

    def _path(self, folders: Folders) -> Path:
        path = folders.claims / self.uri.claim / self.uri.path
        self.check_inside(path, folders)
        # A file keeps its own name, which gives its format. In a Hub cache it is a link to a nameless blob.
        return path if path.is_file() else path.resolve()

    def check_inside(self, path: Path, folders: Folders) -> None:
        if not path.resolve().is_relative_to((folders.claims / self.uri.claim).resolve()):
            raise Failure(Reason.MODEL_NOT_FOUND, f"{self.text} is a link that leads out of its claim.")


def _raise(error: OSError) -> None:
    raise error


def _names_in(folder: Path) -> list[str]:
    return [path.name for path in folder.iterdir()]
