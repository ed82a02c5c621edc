"""Lets a start go on after one rank of a rank group has run out of memory alone, within a step of a trial.

The others then wait in a collective, so all ranks are started again. The new ones are told which trial it
was, and take it to have run out of memory without running it.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch

from diffusion_worker.distributed.lockstep import Lockstep
from diffusion_worker.protocol import RestartRanks
from diffusion_worker.rank.measurement_keys import digest

log = logging.getLogger(__name__)


class TrialLost(torch.OutOfMemoryError):
    """An earlier set of ranks has run out of memory in this trial."""


@dataclass(frozen=True)
class LostTrials:
    """Those of one attempt, which `subject` describes alike in every process."""

    subject: object
    lockstep: Lockstep
    restart: RestartRanks
    notify: Callable[[RestartRanks], None]

    @contextmanager
    def trying(self, *part: object) -> Iterator[None]:
        """The context for one part of the attempt. Raises TrialLost in place of running a lost one."""
        if (key := digest([self.subject, part])) in self.restart.lost_trials:
            raise TrialLost("A rank has run out of device memory in this trial.")

        def restart() -> None:
            log.warning("A rank ran out of device memory alone in a trial, so all ranks start again")
            self.notify(replace(self.restart, lost_trials=self.restart.lost_trials | {key}))

        with self.lockstep.restarting(restart):
            yield
