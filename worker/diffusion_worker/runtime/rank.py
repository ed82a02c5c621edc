"""The rank's process: `python -m diffusion_worker.runtime.rank FD INDEX`.

It gets the spec, opens its device while the supervisor fetches the model, gets the sources, starts, and
then runs one job at a time. Its last word after a failure is a report with the error.
"""

import ctypes
import logging
import os
import signal
import sys
import time
from contextlib import suppress
from multiprocessing.connection import Connection

from diffusion_api.reasons import Failure, Reason, describe
from diffusion_api.report import Finding, Report, Stage
from diffusion_worker.platforms.registry import open_platform
from diffusion_worker.runtime.imports import uncollected
from diffusion_worker.runtime.messages import Done, Job, Ready, RequestError, Step

log = logging.getLogger("diffusion_worker.rank")
_PR_SET_PDEATHSIG = 1


class _Steps:
    """Reports each step of one job, and ends the job when the supervisor asks."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._last: float | None = None

    def __call__(self) -> None:
        if self._connection.poll():  # During a job, only a Cancel can come.
            self._connection.recv()
            raise RequestError(499, "The request was cancelled.")
        now = time.perf_counter()
        self._connection.send(Step(self._last and now - self._last))
        self._last = now


def serve(connection: Connection, index: int) -> None:
    report = Report(stage=Stage.STARTING, fallback_reasons=[])

    def tell(latest: Report) -> None:
        nonlocal report
        report = latest
        connection.send(latest)

    try:
        spec = connection.recv()
        platform = open_platform(spec.accelerator, index)
        # diffusers takes seconds to import, which a missing device need not wait for.
        with uncollected():
            from diffusion_worker.runtime.startup import Session

        session = Session(spec, platform, tell)
        session.start(connection.recv())
        _silence_libraries()
        report = session.report()
        connection.send(Ready(report, session.abilities))
        while True:
            if isinstance(job := connection.recv(), Job):  # A Cancel may come after its job has ended.
                session.runner.on_step = _Steps(connection)
                try:
                    connection.send(Done(session.runner.run(job), session.report()))
                except RequestError as error:
                    connection.send(Done(error, session.report()))
    except (EOFError, ConnectionError):
        return
    except Exception as error:
        if not isinstance(error, Failure) or error.__cause__:
            log.exception("Rank %d failed", index)
        unnamed = Reason.RANK_DIED if report.stage == Stage.SERVING else Reason.LOAD_FAILED
        failure = (
            error if isinstance(error, Failure) else Failure(unnamed, f"Rank {index}: {describe(error)}")
        )
        connection.send(report.model_copy(update={"error": Finding.of(failure)}))


def _silence_libraries() -> None:
    """Their warnings quote the prompts that they truncate."""
    for name in ("diffusers", "transformers"):
        logging.getLogger(name).setLevel(logging.ERROR)


if __name__ == "__main__":
    with suppress(AttributeError):  # On Linux, end with the supervisor even from inside a driver call.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    logging.basicConfig(
        level=logging.INFO, format=f"%(asctime)s %(levelname)s rank {sys.argv[2]}: %(message)s"
    )
    serve(Connection(int(sys.argv[1])), int(sys.argv[2]))
    os._exit(1)  # A lost device can hang an orderly exit, and the kernel frees all that we hold.
