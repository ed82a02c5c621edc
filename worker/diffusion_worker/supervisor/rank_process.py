"""Starts a rank's process, and carries messages between it and the supervisor's event loop."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path

from diffusion_api import names
from diffusion_api.rank_layout import RankLayout
from diffusion_worker.host import bulk_messages, cpus
from diffusion_worker.protocol import KernelState, RankSetup, RestartRanks, WeightFile, WeightFiles
from diffusion_worker.supervisor import rank_exit, rank_output

# A rank reads local files, and never contacts the Hub. The libraries would otherwise download kernels, which
# are remote code.
_RANK_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "0",
    "DIFFUSERS_DISABLE_REMOTE_CODE": "1",
    "TQDM_DISABLE": "1",
    "CACHE_DIT_LOG_LEVEL": "ERROR",
    "GLOO_SOCKET_IFNAME": "lo",  # Collectives have no authentication, so they stay on loopback.
    "NCCL_SOCKET_IFNAME": "lo",
}
# Under a memory budget, this keeps fragmentation within the margin.
_TIGHT_ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# torch reads only the first of these that is set, so ours would hide a user's setting in the others.
_ALLOCATOR_VARIABLES = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
_SECRETS = ("HF_TOKEN", names.API_KEY_VARIABLE, names.API_KEY_FILE_VARIABLE)


def collective_variables(layout: RankLayout) -> dict[str, str]:
    """Where ranks use several communicators, a device is to start their kernels in the order of launch."""
    return {"NCCL_LAUNCH_ORDER_IMPLICIT": "1"} if layout.splits_requests else {}


def _default_variables(setup: RankSetup) -> dict[str, str]:
    """The environment variables that a rank gets unless the user has set them."""
    defaults = {"TORCHINDUCTOR_COMPILE_THREADS": str(cpus.compile_processes(setup.parallel.ranks))}
    defaults["CUDA_MODULE_LOADING"] = "LAZY"  # torch sets it too, but the driver is started before torch.
    defaults |= collective_variables(setup.parallel.layout)
    if setup.measures_memory and os.environ.keys().isdisjoint(_ALLOCATOR_VARIABLES):
        defaults |= _TIGHT_ALLOCATOR
    return defaults


def spawn(index: int, channel: socket.socket, setup: RankSetup) -> subprocess.Popen[bytes]:
    defaults = _default_variables(setup)
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "diffusion_worker.rank.process", str(channel.fileno()), str(index)],
        pass_fds=[channel.fileno()],
        stdout=subprocess.PIPE if _logs_json() else None,
        stderr=subprocess.STDOUT if _logs_json() else None,
        stdin=subprocess.DEVNULL,
        env=defaults | {k: v for k, v in os.environ.items() if k not in _SECRETS} | _RANK_ENVIRONMENT,
        start_new_session=True,  # A Ctrl-C is for the supervisor, which drains first.
    )


def _logs_json() -> bool:
    return os.environ.get(names.LOG_FORMAT_VARIABLE) == "json"


class RankProcess:
    """The supervisor's handle on one rank's process.

    `receive` is called on the event loop with each message from the rank. When the process ends, it is called
    once more, with a Failure that says how, or with `RestartRanks` if plain blocks would avoid that.
    """

    def __init__(
        self, index: int, setup: RankSetup, receive: Callable[["RankProcess", object], None]
    ) -> None:
        self.index, self._restart = index, setup.restart or RestartRanks()
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = spawn(index, theirs, setup)
        self._relay = rank_output.relay(self._process.stdout, index) if self._process.stdout else None
        self._connection = Connection(ours.detach())
        self._sender = ThreadPoolExecutor(1, f"to-rank-{index}")  # A hung rank must not block the probes.
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, args=(loop, partial(receive, self)), daemon=True).start()
        self.send(setup)

    def send(self, message: object) -> None:
        self._sender.submit(self._connection.send, message)

    def kill(self) -> bool:
        """Returns whether the process has exited."""
        self._process.kill()
        has_exited = False
        # A process that is stuck in the driver may never exit, so the wait has a limit.
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5)
            has_exited = True
        if self._relay:  # The rank's last lines may say why it failed.
            self._relay.join(1)
        return has_exited

    def _listen(self, loop: asyncio.AbstractEventLoop, receive: Callable[[object], None]) -> None:
        files: dict[Path, WeightFile] = {}
        trial = KernelState(is_on_trial=False)
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(EOFError, OSError):
                while True:
                    if isinstance(message := bulk_messages.receive(self._connection), WeightFiles):
                        files |= {file.path: file for file in message.files}
                    elif isinstance(message, KernelState):
                        trial = message
                    else:
                        loop.call_soon_threadsafe(receive, message)
            failure = rank_exit.explain(self.index, self._process.wait(), list(files.values()))
            why = f"the kernels ended their process: {failure.message.rstrip('.')}"
            without = (
                replace(self._restart, why_uncompiled=why)
                if trial.are_compiled
                else replace(self._restart, why_plain=why, why_unfused=why)
            )
            loop.call_soon_threadsafe(receive, without if trial.is_on_trial else failure)
