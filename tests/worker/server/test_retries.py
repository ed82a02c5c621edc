"""How the official client fares when a request fails or waits. The app is real, and its rank is not."""

import asyncio

import httpx2
import openai
import pytest

from diffusion_api.http import events
from diffusion_api.rank_layout import RankLayout
from diffusion_worker.config import WorkerConfig
from diffusion_worker.protocol import RunRequest
from diffusion_worker.request_error import RequestError
from diffusion_worker.requests.capabilities import Parameter, PipelineCapabilities
from diffusion_worker.server.app import create_app
from diffusion_worker.server.routes import image_stream
from diffusion_worker.supervisor.scheduler import Scheduler
from tests.worker.harness import spec_for
from tests.worker.warm import warm_supervisor

CAPABILITIES = PipelineCapabilities(
    video=False,
    tasks={"generate": {"prompt": Parameter(frozenset({"str"}))}},
    inputs={"generate": {}},
    size_step=1,
    frame_step=1,
    min_frames=1,
    default_size=None,
    only_size=None,
    chooses_size=False,
    largest_side=None,
    max_tokens=None,
    ignores_guidance=False,
    classes=0,
    labels={},
)


class Rank:
    """Counts the requests that it is sent, and answers each with `outcome`, if it has one."""

    index, runs, outcome = 0, 0, None

    def __init__(self, dispatcher):
        self._dispatcher, dispatcher.rank_groups = dispatcher, [[self]]

    def send(self, message):
        if isinstance(message, RunRequest):
            self.runs += 1
            if self.outcome:
                asyncio.get_running_loop().call_soon(
                    self._dispatcher.receive, message.request_id, self.outcome
                )


@pytest.fixture
def supervisor():
    spec = spec_for("/absent", serving={"requestTimeoutSeconds": 1})
    return warm_supervisor("a", WorkerConfig.resolve(spec), CAPABILITIES)


@pytest.fixture
def rank(supervisor):
    return Rank(supervisor._dispatcher)


@pytest.fixture
def client(supervisor, rank):
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(supervisor, None)))
    return openai.AsyncOpenAI(base_url="http://127.0.0.1/v1", api_key="unused", http_client=http)


@pytest.mark.parametrize(("outcome", "status"), [(None, 504), (RequestError(500, "It failed."), 500)])
async def test_a_request_that_failed_or_timed_out_is_sent_once(client, rank, outcome, status):
    rank.outcome = outcome
    with pytest.raises(openai.InternalServerError) as raised:
        await client.images.generate(prompt="a")
    sent_before = raised.value.request.headers["x-stainless-retry-count"]
    assert (raised.value.status_code, rank.runs, sent_before) == (status, 1, "0")


async def test_a_worker_that_is_starting_is_asked_again(client, supervisor):
    supervisor.is_starting = True
    with pytest.raises(openai.InternalServerError) as raised:
        await client.with_options(max_retries=1).images.generate(prompt="a")
    assert raised.value.request.headers["x-stainless-retry-count"] == "1"


def test_retry_after_stays_within_what_the_client_honours():
    scheduler = Scheduler(RankLayout(), 0)
    scheduler.last_seconds = 900
    assert scheduler.retry_after() == openai._constants.MAX_RETRY_AFTER_DELAY


async def test_a_stream_that_stands_still_repeats_its_progress_until_its_error(client, monkeypatch):
    monkeypatch.setattr(events, "KEEP_ALIVE_SECONDS", 0)
    monkeypatch.setattr(image_stream, "_POLL_SECONDS", 0.001)
    stream = await client.images.generate(prompt="a", stream=True)
    assert [(await anext(stream)).progress for _ in range(3)] == [0, 0, 0]
    with pytest.raises(openai.APIError, match="deadline") as raised:
        _ = [event async for event in stream]
    assert raised.value.code == "Timeout"
