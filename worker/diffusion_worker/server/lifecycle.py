"""Runs the HTTP server and the supervisor together, until the worker has drained or failed."""

import asyncio
import logging
import signal
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import uvicorn

from diffusion_api.api_keys import ApiKeys
from diffusion_api.report import Finding
from diffusion_worker.executor.supervisor import Supervisor
from diffusion_worker.server.app import create_app
from diffusion_worker.server.body_transfer import SILENCE_SECONDS
from diffusion_worker.server.connection import Connection
from diffusion_worker.server.jobs.service import Jobs
from diffusion_worker.server.jobs.setup import JobSetup

log = logging.getLogger(__name__)
# Longer than clients and proxies keep an idle connection, so that it is they who close it.
_KEEP_ALIVE_SECONDS = 620


class _Server(uvicorn.Server):
    """A uvicorn server that leaves signals to `serve`.

    On SIGTERM, uvicorn itself would stop listening while the Service still sends requests.
    """

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield


async def serve(
    name: str,
    supervisor: Supervisor,
    listener: socket.socket,
    api_keys: ApiKeys | None,
    drain_seconds: float,
    job_setup: JobSetup,
) -> Finding | None:
    """Runs until a signal or a failure, and returns the failure."""
    header_seconds = min(SILENCE_SECONDS, supervisor.spec.serving.request_timeout_seconds)
    app = create_app(name, supervisor, api_keys, job_setup)
    jobs: Jobs = app.state.jobs
    config = uvicorn.Config(
        app,
        http=partial(Connection, header_seconds=header_seconds),  # type: ignore[arg-type]
        ws="none",
        log_config=None,
        access_log=False,
        timeout_keep_alive=_KEEP_ALIVE_SECONDS,
    )
    server, loop = _Server(config), asyncio.get_running_loop()

    def stop_listening() -> None:
        server.should_exit = True  # uvicorn then waits for the requests that it has.

    def drain() -> None:
        server.force_exit = supervisor.draining  # After a second signal, open requests are not waited for.
        seconds = drain_seconds if supervisor.ready else 0
        log.info("Draining: taking requests for %g more seconds, then finishing them", seconds)
        supervisor.draining = True
        tasks.append(asyncio.create_task(finish(seconds)))

    async def finish(seconds: float) -> None:
        await asyncio.sleep(seconds)
        if not server.force_exit:
            await jobs.drain()
        stop_listening()

    async def end_on_failure() -> None:
        await supervisor.failed.wait()
        config.timeout_graceful_shutdown = 2
        stop_listening()

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, drain)
    tasks = [asyncio.create_task(end_on_failure()), asyncio.create_task(jobs.maintain())]
    if api_keys:
        tasks.append(asyncio.create_task(api_keys.follow()))
    try:
        supervisor.start()
        await server.serve([listener])
    finally:
        for task in tasks:
            task.cancel()
        supervisor.stop()
        await jobs.close()
    return supervisor.report.error
