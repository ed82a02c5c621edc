"""A real supervisor with real rank processes, forked from one that has done the slow imports."""

import asyncio
import multiprocessing
import os
import tempfile
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from unittest import mock

from diffusion_worker.sources.base import Folders
from diffusion_worker.supervisor import rank_process
from diffusion_worker.supervisor.supervisor import Supervisor
from tests.worker.harness import config_for, params_for
from tests.zoo import PICTURE

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.worker.preloaded"])
PATIENCE = 300


def _rank(channel, index, prepare):
    from diffusion_worker.pipelines import outputs
    from diffusion_worker.rank import process as rank

    os.environ.update(rank_process._RANK_ENVIRONMENT)
    outputs.to_uint8 = lambda pixels: pixels  # So that tests can compare more finely than bytes.
    prepare(index)
    rank.serve(rank.Channel(channel.detach()), index)
    os._exit(1)


def _as_it_is(index):
    pass


class Forked:
    stdout = None

    def __init__(self, index, channel, spec, prepare):
        # The imports ask whether there is a GPU, and a process that has asked cannot be forked.
        context = FORKS if spec.accelerator.type == "emulated" else multiprocessing.get_context("spawn")
        self._process = context.Process(target=_rank, args=(channel, index, prepare), daemon=True)
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def wait(self, seconds=None):
        self._process.join(seconds)
        return self._process.exitcode or 0


class Pod:
    def __init__(self, supervisor):
        self.supervisor = supervisor

    @property
    def report(self):
        return self.supervisor.report

    @property
    def reasons(self):
        return [(finding.reason, finding.component) for finding in self.report.fallback_reasons]

    @property
    def processes(self):
        return [rank._process for rank in self.supervisor._ranks]

    def part(self, name="transformer", rank=None):
        report = self.report if rank is None else self.supervisor.lone.version.loaded.rank_reports[rank]
        return next(entry for entry in report.components if entry.name == name)

    def draw(self, arguments=PICTURE, seed=7, lora=None):
        work = self.supervisor.run(params_for(arguments, seed, lora))
        return asyncio.ensure_future(asyncio.wait_for(work, PATIENCE))

    async def until(self, check):
        async with asyncio.timeout(PATIENCE):
            while not check():
                await asyncio.sleep(0.01)

    def steps(self):
        return self.supervisor.metrics.registry.get_sample_value("diffusion_worker_step_seconds_count")


@asynccontextmanager
async def pod(
    folder, accelerator="emulated", prepare=_as_it_is, fails=False, claims=None, cache_folder=None, **fields
):
    """`prepare` runs first in each rank's process, with its index."""
    own_cache = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
    folders = Folders(claims or folder, cache_folder or Path(own_cache.name))
    supervisor = Supervisor("toy", config_for(folder, accelerator, **fields), folders, None)
    # The patch lasts only for each launch, since pods that overlap may end in any order.
    forking = mock.patch.object(rank_process, "spawn", partial(Forked, prepare=prepare))
    supervisor._launch = forking(supervisor._launch)
    try:
        supervisor.start()
        await (running := Pod(supervisor)).until(lambda: supervisor.ready or supervisor.failed.is_set())
        assert bool(supervisor.report.error) == fails, supervisor.report.error
        yield running
    finally:
        supervisor.stop()
        own_cache.cleanup()
