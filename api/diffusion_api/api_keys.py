"""The API keys that a worker accepts, which may change while it serves."""

import asyncio
import codecs
import hashlib
import hmac
import logging
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Self

from diffusion_api import names
from diffusion_api.reasons import Failure, Reason

log = logging.getLogger(__name__)
_POLL_SECONDS = 1


class ApiKeys:
    """One or more keys, from a file or from a variable. There is never a time at which it holds none.

    If the file becomes empty, missing or unreadable, the last good keys stay. People replace a Secret by
    deleting it and creating it again, and that must neither open the API nor fail a request.
    """

    def __init__(self, digests: frozenset[bytes], path: Path | None = None) -> None:
        self._digests, self._path = digests, path
        self._problem: str | None = None  # What is wrong with the file now. It has been logged.

    @classmethod
    def from_environment(cls, environment: Mapping[str, str], required: bool) -> Self | None:
        """The keys, or None if the API is open. If a file is named, the keys in the variable do not count."""
        if file := environment.get(names.API_KEY_FILE_VARIABLE):
            try:
                return cls(_read(Path(file)), Path(file))
            except _NoKeys as problem:
                message = f"{problem} Check the Secret and the key that serving.apiKeySecretRef names."
                raise Failure(Reason.CONTAINER_CONFIG_ERROR, message) from None
        if digests := _digests(os.fsencode(environment.get(names.API_KEY_VARIABLE, ""))):
            return cls(digests)
        if required:
            message = f"serving.apiKeySecretRef is set, but the key ({names.API_KEY_VARIABLE}) is empty."
            raise Failure(Reason.CONTAINER_CONFIG_ERROR, message)
        return None

    def accepts(self, authorization: str) -> bool:
        """Whether an Authorization header holds one of the keys.

        It compares digests, and all of them, so its time shows neither a key's length nor which key matched.
        """
        self.refresh()
        scheme, _, token = authorization.partition(" ")
        offered = hashlib.sha256(token.encode("latin-1").strip()).digest()
        matches = [hmac.compare_digest(offered, digest) for digest in self._digests]
        return scheme.lower() == "bearer" and any(matches)

    def refresh(self) -> None:
        """Read the file again. It is opened by name each time, because the kubelet swaps a symlink."""
        if self._path is None:
            return
        try:
            digests = _read(self._path)
        except _NoKeys as problem:
            if str(problem) != self._problem:
                log.error("%s The last good keys stay in force, but a new worker will not start.", problem)
            self._problem = str(problem)
            return
        if digests != self._digests or self._problem:
            log.info("Read %d API keys from %s", len(digests), self._path)
        self._digests, self._problem = digests, None

    async def follow(self) -> None:
        """Keep refreshing, so that the last good keys are the latest even if no request came."""
        while self._path:
            await asyncio.sleep(_POLL_SECONDS)
            self.refresh()


class _NoKeys(Exception):
    """The key file gives no key. The text says why."""


def _read(path: Path) -> frozenset[bytes]:
    try:
        digests = _digests(path.read_bytes())
    except OSError as error:
        raise _NoKeys(f"The API key file {path} cannot be read: {error.strerror}.") from None
    if not digests:
        raise _NoKeys(f"The API key file {path} is empty.")
    return digests


def _digests(data: bytes) -> frozenset[bytes]:
    """The SHA-256 of the key on each line."""
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):  # Windows PowerShell writes this.
        data = data.decode("utf-16", errors="replace").encode()
    keys = (line.removeprefix(codecs.BOM_UTF8).strip() for line in data.splitlines())
    return frozenset(hashlib.sha256(key).digest() for key in keys if key)
