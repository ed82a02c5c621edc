"""The order in which requests reach the ranks, and what their callers get. The ranks here are only lists."""

import asyncio

import pytest

from diffusion_api.rank_layout import RankLayout
from diffusion_worker.protocol import CancelRequest, RunRequest
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.params import RequestParams
from diffusion_worker.supervisor.dispatcher import Dispatcher
from diffusion_worker.supervisor.loaded_model import ModelCounts
from diffusion_worker.supervisor.scheduler import Place, Request, RequestState, Scheduler


class Model:
    def __init__(self, tier="device"):
        self.key, self.tier, self.counts = str(id(self)), tier, ModelCounts()

    @property
    def is_warm(self):
        return self.tier != "disk"


ONLY = Model()


class FakeRank(list):
    send = list.append


class Pod:
    """Requests are told apart by their seeds."""

    def __init__(self, rank_groups=1, ranks=1, queue_size=8, lanes=1):
        self.busy, self.timings = {}, []
        self.dispatcher = Dispatcher(
            Scheduler(RankLayout(rank_groups, context=ranks), queue_size, lanes),
            self.busy.__setitem__,
            self.timings.append,
        )
        self.dispatcher.rank_groups = [[FakeRank() for _ in range(ranks)] for _ in range(rank_groups)]

    async def submit(self, *seeds, model=ONLY):
        tasks = [
            asyncio.ensure_future(
                self.dispatcher.run(Request(RequestParams("generate", {}, seed), Place(model)))
            )
            for seed in seeds
        ]
        await asyncio.sleep(0)
        return tasks

    def sent(self, rank_group=0, rank=0):
        messages = self.dispatcher.rank_groups[rank_group][rank]
        return [
            "cancel" if isinstance(message, CancelRequest) else message.params.seed for message in messages
        ]

    def answer(self, outcome, rank_group=0):
        runs = [sent for sent in self.dispatcher.rank_groups[rank_group][0] if isinstance(sent, RunRequest)]
        self.dispatcher.receive(runs[-1].request_id, outcome)


async def test_requests_run_one_at_a_time_in_the_order_of_arrival():
    pod = Pod()
    tasks = await pod.submit(1, 2, 3)
    for count, image in enumerate("abc", 1):
        assert pod.sent() == [1, 2, 3][:count]
        pod.answer(image)
    assert await asyncio.gather(*tasks) == ["a", "b", "c"]


async def test_a_waiting_request_goes_to_the_first_rank_group_that_is_free():
    pod = Pod(rank_groups=2)
    await pod.submit(1, 2, 3)
    pod.answer("b", rank_group=1)
    assert (pod.sent(0), pod.sent(1)) == ([1], [2, 3])


async def test_a_rank_group_is_free_only_once_all_its_ranks_have_answered():
    pod = Pod(ranks=2)
    first, _ = await pod.submit(1, 2)
    pod.answer(None)
    assert (pod.sent(rank=0), pod.sent(rank=1)) == ([1], [1])
    pod.answer("a")
    assert (await first, pod.sent(rank=1)) == ("a", [1, 2])


async def test_the_caller_gets_the_error_of_the_rank_that_failed_and_not_of_those_it_stopped():
    pod = Pod(ranks=2)
    (task,) = await pod.submit(1)
    pod.answer(RequestError(499, "stopped"))
    pod.answer(RequestError(500, "out of memory"))
    with pytest.raises(RequestError, match="out of memory"):
        await task


@pytest.mark.parametrize("queue_size", [0, 2])
async def test_a_full_queue_refuses_the_next_request(queue_size):
    *accepted, refused = await Pod(queue_size=queue_size).submit(*range(queue_size + 2))
    assert (refused.exception().status, any(task.done() for task in accepted)) == (429, False)


async def test_a_request_that_is_cancelled_while_it_waits_frees_its_place():
    pod = Pod(queue_size=1)
    _, waiting = await pod.submit(1, 2)
    waiting.cancel()
    await pod.submit(3)
    pod.answer("a")
    assert pod.sent() == [1, 3]


async def test_a_request_that_was_cancelled_a_moment_ago_never_reaches_a_rank():
    pod = Pod()
    _, waiting, _ = await pod.submit(1, 2, 3)
    waiting.cancel()
    pod.answer("a")
    assert pod.sent() == [1, 3]


async def test_a_request_that_is_cancelled_while_it_runs_holds_its_rank_group_until_the_ranks_stop():
    pod = Pod()
    running, _ = await pod.submit(1, 2)
    running.cancel()
    await asyncio.sleep(0)
    assert pod.sent() == [1, "cancel"]
    pod.answer(RequestError(499, "stopped"))
    assert (pod.sent(), pod.timings) == ([1, "cancel", 2], [])


async def test_the_watchdog_runs_only_while_a_rank_group_is_busy():
    pod = Pod()
    await pod.submit(1)
    assert pod.busy == {0: True}
    pod.answer("a")
    assert (pod.busy, len(pod.timings)) == ({0: False}, 1)


async def test_a_failed_worker_fails_every_request():
    pod = Pod()
    tasks = await pod.submit(1, 2)
    pod.dispatcher.fail_all(lambda: RequestError(503, "gone"))
    assert [error.status for error in await asyncio.gather(*tasks, return_exceptions=True)] == [503, 503]


def scheduler_with(count, rank_groups=1):
    scheduler = Scheduler(RankLayout(rank_groups), queue_size=8)
    return scheduler, [
        scheduler.add(Request(RequestParams("generate", {}, 0), Place(ONLY))) for _ in range(count)
    ]


def test_the_scheduler_starts_one_request_on_each_idle_rank_group():
    scheduler, requests = scheduler_with(3, rank_groups=2)
    assert (scheduler.schedule(), scheduler.schedule()) == (requests[:2], [])
    assert [(request.state.name, request.rank_group) for request in requests] == [
        ("RUNNING", 0),
        ("RUNNING", 1),
        ("WAITING", None),
    ]


@pytest.mark.parametrize(
    ("outcome", "cancelled", "state"),
    [
        ("pixels", False, RequestState.FINISHED),
        (RequestError(500, "failed"), False, RequestState.FAILED),
        ("pixels", True, RequestState.CANCELLED),
    ],
)
def test_a_request_ends_in_the_state_that_says_how(outcome, cancelled, state):
    scheduler, (request,) = scheduler_with(1)
    scheduler.schedule()
    if cancelled:
        scheduler.cancel(request)
    assert scheduler.record_outcome(request.id, outcome) is request
    assert (request.state, scheduler.running) == (state, {})


async def test_requests_fill_the_lanes_of_the_least_busy_rank_group_and_then_the_queue():
    pod = Pod(rank_groups=2, queue_size=1, lanes=2)
    tasks = await pod.submit(1, 2, 3, 4, 5, 6)
    assert (pod.sent(0), pod.sent(1), tasks[5].exception().status) == ([1, 3], [2, 4], 429)
    pod.answer("the later of two", rank_group=1)
    assert (await tasks[3], tasks[1].done(), pod.sent(1)) == ("the later of two", False, [2, 4, 5])


async def order_of(pod, models):
    """The order in which one request for each of these models runs, if they all come at once."""
    for seed, model in enumerate(models):
        await pod.submit(seed, model=model)
    for _ in models[1:]:
        pod.answer("an image")
    return pod.sent()


async def test_waiting_requests_are_grouped_by_model():
    a, b, c = (Model("host") for _ in range(3))
    assert await order_of(Pod(), [a, b, c, a, b, c]) == [0, 3, 1, 4, 2, 5]


async def test_a_model_that_is_on_the_device_goes_before_one_that_is_not():
    assert await order_of(Pod(), [Model(), Model("host"), Model()]) == [0, 2, 1]


async def test_a_request_is_overtaken_by_at_most_eight_others():
    order = await order_of(Pod(queue_size=32), [ONLY, Model("host"), *[ONLY] * 20])
    assert order.index(1) == 1 + 8


def test_a_request_is_not_overtaken_by_one_that_would_take_long():
    scheduler = Scheduler(RankLayout(), queue_size=8)
    requests = [Request(RequestParams("generate", {}, 0), Place(m)) for m in (Model("host"), ONLY)]
    for request in requests:
        scheduler.add(request)
    scheduler.last_seconds = 300
    assert scheduler.schedule() == requests[:1]


async def test_a_cold_request_lets_others_pass_and_goes_first_once_its_model_is_warm():
    pod, cold = Pod(), Model("disk")
    await pod.submit(1, model=cold)
    await pod.submit(2, 3)
    cold.tier = "host"
    pod.answer("an image")
    assert pod.sent() == [2, 1]


async def test_lanes_run_one_model_at_a_time():
    pod = Pod(lanes=2)
    await pod.submit(1)
    await pod.submit(2, model=Model())
    assert pod.sent() == [1]
    pod.answer("an image")
    assert pod.sent() == [1, 2]
