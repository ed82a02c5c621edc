"""The rank process, which drives one device: `python -m diffusion_worker.rank.process FD INDEX`.

It receives its setup. While the supervisor fetches a model, it opens its device and imports its libraries.
Then it loads the models that it is sent, and runs requests on each of its lanes. If it fails, its last
message is a report with the error. `protocol.py` lists the messages.

Nothing at the top of this module imports torch, so that the device can be opened during that import.
"""

import ctypes
import os
import resource
import signal
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any

from diffusion_api import logs, names
from diffusion_worker.compat.optional_imports import importing, prepare_libraries
from diffusion_worker.host import bulk_messages, cpus
from diffusion_worker.platforms import cuda_driver
from diffusion_worker.protocol import RankSetup, RankStarted
from diffusion_worker.rank.inbox import Inbox
from diffusion_worker.rank.reporting import Reporter

if TYPE_CHECKING:
    from diffusion_worker.rank.models import Models

_PR_SET_PDEATHSIG = 1


class Channel(Connection):
    """A rank's connection to the supervisor. It has a lock, because several threads may send."""

    _lock = threading.Lock()

    def send(self, obj: object) -> None:
        with self._lock:
            bulk_messages.send(self, obj)


def serve(connection: Channel, index: int) -> None:
    """Run a rank. This returns only after a failure, or when the supervisor has gone."""
    reporter = Reporter(connection.send, index)
    try:
        setup: RankSetup = connection.recv()
        models = _start(setup, index, reporter)
    except Exception as error:
        return reporter.fail(error)
    inbox = Inbox(connection, models.handle)
    for lane in range(1, setup.lanes):
        threading.Thread(target=_take_requests, args=(inbox, models, lane, reporter), daemon=True).start()
    return _take_requests(inbox, models, 0, reporter)


def _start(setup: RankSetup, index: int, reporter: Reporter) -> "Models":
    """Open the device, join the other ranks, import the libraries, and send `RankStarted`."""
    parallel = setup.parallel
    with suppress(ValueError):  # Each model keeps its weight files open, and a pool may have hundreds.
        resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with cuda_driver.opening_early(setup.accelerator.type, index), importing():
        import torch

        from diffusion_worker.distributed.parallel_state import ParallelState
        from diffusion_worker.platforms.registry import open_platform

    platform = open_platform(setup.accelerator, index)
    torch.set_num_threads(cpus.compute_threads(torch.get_num_threads(), parallel.ranks))
    if setup.measures_memory:
        # This looks for other processes on the device. It must do so before NCCL takes memory, which
        # could be mistaken for theirs.
        platform.memory()
    ranks = ParallelState.join(index, parallel.layout, setup.rendezvous, platform)
    ranks.on_failure, reporter.has_peers = reporter.fail, ranks.world_size > 1
    if setup.compile_cache:
        os.environ["TORCHINDUCTOR_CACHE_DIR"] = str(setup.compile_cache)
        # The codec's kernels are built before Inductor would set this.
        os.environ.setdefault("TRITON_CACHE_DIR", str(setup.compile_cache / "triton"))
    with importing():
        prepare_libraries(setup.packages)
        from diffusion_worker.rank.models import Models

    models = Models(setup, platform, ranks, reporter, ExitStack())  # It lasts as long as the process.
    device = {"platform": platform.name, "device": platform.device_name}
    reporter.report = reporter.report.model_copy(update=device)
    reporter.send(RankStarted(reporter.report))
    return models


def _take_requests(inbox: Inbox, models: "Models", lane: int, reporter: Reporter) -> None:
    for request, cancelled in inbox.requests():
        try:
            models.run(request, cancelled, lane)
        except Exception as error:
            with logs.context(request_id=request.log_id):
                return reporter.fail(error)
    return None


def _configure_logs(index: int) -> None:
    """Log as the supervisor does. It has checked the two variables, and set them from its flags."""
    level: Any = os.environ.get(names.LOG_LEVEL_VARIABLE, "info")
    log_format: Any = os.environ.get(names.LOG_FORMAT_VARIABLE, "text")
    logs.configure("diffusion_worker", level, log_format, rank=index)


if __name__ == "__main__":
    with suppress(AttributeError):  # prctl exists only on Linux.
        # Have the kernel kill this process when the supervisor ends, even from inside a driver call.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    _configure_logs(int(sys.argv[2]))
    serve(Channel(int(sys.argv[1])), int(sys.argv[2]))
    os._exit(1)  # A lost device can hang an orderly exit, and the kernel frees all that we hold.
