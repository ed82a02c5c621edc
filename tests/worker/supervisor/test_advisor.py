"""A worker says when it waits for weights, and names the setting that would help."""

import pytest

from diffusion_api.report import ComponentReport, Report
from diffusion_worker.supervisor.advisor import Advisor
from tests.support import TOY
from tests.worker.harness import BOTH, config_for
from tests.worker.pod import pod
from tests.zoo import PICTURE

GIB = 2**30


class Worker:
    """It streams a DiT of 40 blocks and 20 GiB, and each request takes ten seconds."""

    def __init__(self, pinned=20 * GIB, placement="streamed", offload=BOTH, **fields):
        self.now = 0
        sizes = {"blocks": 40, "weight_bytes": 20 * GIB, "pinned_bytes": pinned}
        dit = ComponentReport(name="transformer", role="dit", placement=placement, backing="a", **sizes)
        self.report = Report(
            stage="Serving", fallback_reasons=[], components=[dit], stall_seconds=99, link_seconds=9
        )
        self.advisor = Advisor(config_for(TOY, offload=offload, **fields), lambda: self.now)
        self.advisor.observe(self.report)

    def serve(self, stalled, gib_a_second=20, count=4, queued=False, evicted=0):
        for _ in range(count):
            self.now += 1000  # Idle time counts for nothing.
            self.advisor.mark(0, True)
            self.now += 10
            self.advisor.mark(0, False)
            added = {"stall_seconds": stalled, "link_seconds": 10, "link_bytes": 10 * gib_a_second * GIB}
            added["evicted_blocks"] = evicted
            self.report = self.report.with_counters(
                {k: getattr(self.report, k) + v for k, v in added.items()}
            )
            self.advisor.observe(self.report, queued)
        return self.advisor.advice


def test_a_small_share_of_waiting_gets_no_advice():
    assert Worker().serve(stalled=2) is None


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({}, "residentLayers: 20 would make requests about 2.0 times as fast, for 10.0 GiB more"),
        ({"pinned": 0, "offload": BOTH | {"pinMemory": False}}, "offload.pinMemory: true"),
        ({"pinned": GIB}, "resources.limits.memory"),
        (
            {"offload": {"mode": "auto"}},
            "A device that is 10.0 GiB larger would make requests about 2.0 times",
        ),
        ({"accelerator": {"memoryBudget": "8Gi"}}, "An accelerator.memoryBudget that is 10.0 GiB larger"),
        (
            {
                "accelerator": {"memoryBudget": "8Gi"},
                "offload": BOTH | {"layerOptions": {"dit": {"residentLayers": 0}}},
            },
            "residentLayers: 20",
        ),
        ({"placement": "turns"}, "offload.mode: auto"),
    ],
)
def test_waiting_for_half_of_the_time_names_a_setting_and_its_gain(fields, words):
    advice = Worker(**fields).serve(stalled=5)
    assert (advice.reason, "50% of the time" in advice.message, words in advice.hint) == (
        "WaitingForWeights",
        True,
        True,
    )


@pytest.mark.parametrize(
    ("gib", "words"),
    [(80, "[dit] would make requests about 1.7"), (20, "residentLayers: 16 would make requests about 1.7")],
)
def test_waiting_for_the_text_encoders_is_not_blamed_on_the_dit(gib, words):
    worker = Worker()
    encoder = ComponentReport(name="t5", role="text_encoder", backing="a", streamed_bytes=gib * GIB)
    worker.report = worker.report.model_copy(update={"components": [*worker.report.components, encoder]})
    assert words in worker.serve(stalled=5, count=1).hint


def test_a_queue_adds_the_number_of_requests_that_should_share_the_copies():
    assert "maxConcurrentRequests: 4" in Worker().serve(stalled=7.5, queued=True).hint


def test_context_parallel_ranks_are_told_of_allgather_and_not_of_concurrency():
    hint = Worker(parallel={"contextParallelSize": 2}).serve(stalled=2 * 7.5, queued=True).hint
    assert "weightTransfer: allgather, with no residentLayers, could make requests up to 2.0 times" in hint
    assert "maxConcurrentRequests" not in hint


def test_ranks_that_gather_are_told_that_more_memory_helps_only_without_that():
    offload = {"mode": "auto", "layerOptions": {"dit": {"weightTransfer": "allgather"}}}
    worker = Worker(placement="gathered", offload=offload, parallel={"contextParallelSize": 2})
    assert "auto without weightTransfer: allgather" in worker.serve(stalled=2 * 7.5).hint


def test_a_link_far_below_its_earlier_rate_is_named():
    worker = Worker()
    worker.serve(stalled=0)
    advice = worker.serve(stalled=6, gib_a_second=5)
    assert (advice.reason, "20.0 GiB earlier" in advice.message) == ("LinkSlow", True)


def test_advice_stays_through_small_changes_and_ends_with_the_waiting():
    worker = Worker()
    first = worker.serve(stalled=3)
    assert worker.serve(stalled=3.5) == worker.serve(stalled=2.3) == first
    assert worker.serve(stalled=0) is None


@pytest.mark.slow
async def test_a_real_worker_on_a_slow_link_reports_it_after_a_request(saved):
    async with pod(saved("flux"), {"type": "emulated", "linkRate": "500k"}, offload=BOTH) as running:
        assert running.report.advice is None
        await running.draw(PICTURE | {"max_sequence_length": 16})
        assert running.report.advice.reason == "WaitingForWeights"


def test_evicted_blocks_are_not_mistaken_for_a_link_that_other_pods_use():
    worker = Worker(offload={"mode": "auto"})
    worker.serve(stalled=0)
    advice = worker.serve(stalled=5, gib_a_second=6, evicted=9)  # They are staged, and so slower.
    assert (advice.reason, advice.hint.startswith("Large requests have evicted")) == (
        "WaitingForWeights",
        True,
    )
    assert worker.serve(stalled=5, gib_a_second=6).reason == "LinkSlow"
