"""Fetches the model on a thread, while the ranks import their libraries."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypeVar

from diffusion_api import uri
from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Report, Stage
from diffusion_api.spec import Model
from diffusion_worker.config import WorkerConfig
from diffusion_worker.sources import fetcher, lora_folder
from diffusion_worker.sources.base import Folders
from diffusion_worker.sources.cache_ledger import Lease
from diffusion_worker.sources.model_files import ModelFiles

T = TypeVar("T")
log = logging.getLogger(__name__)


def _check_lora_folder(model: Model, folders: Folders) -> None:
    """A mounted folder may still appear, so the worker starts without it. A remote one is not waited for."""
    if model.lora_folder and not uri.parse(model.lora_folder).is_downloaded:
        try:
            lora_folder.list_loras(model.lora_folder, folders)
        except Failure as failure:
            log.warning("The folder of LoRAs cannot be listed. %s", failure)


def start_fetch(
    config: WorkerConfig,
    folders: Folders,
    lease: Lease,
    inspect: Callable[[ModelFiles], T],
    on_report: Callable[[Report], None],
    on_unpinned: Callable[[], None],
    on_fetched: Callable[[ModelFiles, T], None],
    on_failure: Callable[[Failure], None],
) -> None:
    """`inspect` may read the files, since it runs on the thread. The others run on the event loop."""
    model = config.model
    on_loop, last_percent = asyncio.get_running_loop().call_soon_threadsafe, None

    def progress(percent: int) -> None:
        nonlocal last_percent
        if percent != last_percent:
            last_percent = percent
            on_loop(on_report, Report(stage=Stage.FETCHING, percent=percent, fallback_reasons=[]))

    def fetch() -> None:
        with lease.collecting(), suppress(RuntimeError):  # The loop may have closed.
            try:
                if any(uri.parse(text).is_downloaded for text in model.fixed_uris):
                    progress(0)
                files = fetcher.fetch(
                    model, folders, progress, config.link_commits, partial(on_loop, on_unpinned)
                )
                _check_lora_folder(model, folders)
                found = inspect(files)
            except Failure as failure:
                on_loop(on_failure, failure)
            except Exception as error:
                log.exception("Fetching the model failed")
                on_loop(on_failure, Failure(Reason.MODEL_NOT_FOUND, describe(error)))
            else:
                on_loop(on_fetched, files, found)

    threading.Thread(target=fetch, daemon=True).start()
