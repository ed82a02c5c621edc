"""The supervisor's handle on a rank's process."""

import asyncio
import os
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection

from diffusion_api import names
from diffusion_api.reasons import Failure, Reason

# A rank gets files, never the Hub. The libraries would otherwise fetch kernels, which is remote code.
_RANK_ENVIRONMENT = {
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "USE_HUB_KERNELS": "0",
    "DIFFUSERS_DISABLE_REMOTE_CODE": "1",
    "TQDM_DISABLE": "1",
}
_SECRETS = ("HF_TOKEN", names.API_KEY_VARIABLE)


class Rank:
    """`receive` gets each message on the event loop, and last a Failure that says how the process ended."""

    def __init__(self, index: int, receive: Callable[[object], None]) -> None:
        self.index = index
        ours, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    "diffusion_worker.runtime.rank",
                    str(theirs.fileno()),
                    str(index),
                ],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                env={k: v for k, v in os.environ.items() if k not in _SECRETS} | _RANK_ENVIRONMENT,
                start_new_session=True,  # A Ctrl-C is for the supervisor, which drains first.
            )
        self._connection = Connection(ours.detach())
        self._sender = ThreadPoolExecutor(1, f"to-rank-{index}")  # A hung rank must not block the probes.
        loop = asyncio.get_running_loop()
        threading.Thread(target=self._listen, args=(loop, receive), daemon=True).start()

    def send(self, message: object) -> None:
        self._sender.submit(self._connection.send, message)

    def kill(self) -> None:
        self._process.kill()
        with suppress(
            subprocess.TimeoutExpired
        ):  # A process that is stuck in the driver cannot be waited for.
            self._process.wait(5)

    def _listen(self, loop: asyncio.AbstractEventLoop, receive: Callable[[object], None]) -> None:
        with suppress(RuntimeError):  # The loop has closed.
            with suppress(EOFError, OSError):
                while True:
                    loop.call_soon_threadsafe(receive, self._connection.recv())
            code = self._process.wait()
            how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
            loop.call_soon_threadsafe(receive, Failure(Reason.RANK_DIED, f"Rank {self.index} {how}."))
