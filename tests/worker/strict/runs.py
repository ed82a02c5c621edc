"""What the tests run in a process that has the strict device. Each returns plain values to assert on."""

import pickle
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from unittest import mock

import numpy as np
import torch

from benchmarks.pool_rank import PoolRank
from diffusion_api.report import Report
from diffusion_worker.hooks import wrap
from diffusion_worker.platforms import registry
from diffusion_worker.rank.runner import PipelineRunner
from diffusion_worker.weights.component import role_of
from tests import modular_zoo, zoo
from tests.modular_zoo import forms
from tests.worker.harness import load_plain, plain, started
from tests.worker.in_process import served
from tests.worker.strict import device, driver, syncs


@dataclass(frozen=True)
class Outcome:
    """One request on the strict device."""

    pixels: np.ndarray
    steady: list[syncs.Sync]  # The synchronisations of its steady steps.
    report: Report


def serve(folder, requests, fault=None, **fields):
    """Start a worker's pipeline, and give each job's outcome. `fault` may first damage the session."""
    device.memory.limit(None)  # An earlier start may have had a budget.
    outcomes = []
    with (
        mock.patch.object(torch, "compile", partial(torch.compile, backend="eager")),
        started(folder, platform=driver.Strict(), **fields) as rank_worker,
        ExitStack() as undo,
    ):
        if fault:
            fault(rank_worker, undo)
        for params in requests:
            with steady_steps(rank_worker.runner.dits) as steady:
                pixels = rank_worker.runner.run_unchecked(params)
            outcomes.append(Outcome(pixels, steady, rank_worker.report()))
    assert not device.pinned, "memory is still pinned after the session has closed"
    return outcomes


def syncs_of_plain_diffusers(folder, arguments):
    """The synchronisations of the steady steps with no worker, and the whole pipeline on the device."""
    device.memory.limit(None)
    pipeline = load_plain(folder, driver.Strict().device)
    models = zoo.models_of(pipeline).items()
    with steady_steps([m for name, m in models if role_of(name, type(m).__name__) == "dit"]) as steady:
        plain(pipeline, arguments)
    return steady


def every_workflow(folder, name):
    """The pixels of each workflow of a modular family, streamed and asked for over HTTP."""
    device.memory.limit(None)
    family = modular_zoo.FAMILIES[name]
    with served(folder, platform=driver.Strict()) as worker:
        assert worker.fallbacks == []
        return {workflow: forms.output(worker, family, workflow) for workflow in family.workflows}


def switch(folders, params, **fields):
    """Load a pool's members, and give each one's image. Each warm-up takes the others off the device."""
    device.memory.limit(None)
    with ExitStack() as undo:
        pool = PoolRank(driver.Strict(), undo)
        errors = [pool.load(str(folder), folder, **fields).error for folder in folders]
        return errors, list(pool.tiers.values()), [pool.run(str(folder), params) for folder in folders]


def syncs_of(statement):
    """Run a statement that may use `x`, four numbers on the device, and `host`, four on the host."""
    names = {"__name__": __name__, "torch": torch, "x": torch.ones(4, device="strict"), "host": torch.ones(4)}
    with syncs.recorded() as found:
        exec(statement, names)
    return [sync.kind for sync in found]


def prepare_rank(folder, index):
    """A pod's `prepare`: the rank opens the strict device, and saves its synchronisations in `folder`."""
    driver.install()
    registry.open_platform = lambda *_: driver.Strict()
    run = PipelineRunner.run

    def recording(runner, params):
        with steady_steps(runner.dits) as steady:
            pixels = run(runner, params)
        (folder / f"{index}.syncs").write_bytes(pickle.dumps(steady))
        return pixels

    PipelineRunner.run = recording


@contextmanager
def steady_steps(dits):
    """Yields a list that, after the block, holds what was recorded from its second call of a DiT to its last.

    That is whole steps, with the scheduler's part. It leaves out the encoders, the VAE, and the first step,
    in which a DiT that takes turns comes to the device.
    """
    steady, calls = [], []

    def marking(forward):
        return lambda *args, **kwargs: (calls.append(len(found)), forward(*args, **kwargs))[1]

    with syncs.recorded() as found, ExitStack() as undo:
        for dit in dits:
            wrap(dit, "forward", marking, undo)
        yield steady
    assert len(calls) > 2, "the request has no steady step"
    steady += found[calls[1] : calls[-1]]
