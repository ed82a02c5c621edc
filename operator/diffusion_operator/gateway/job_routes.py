"""The routes of video jobs.

A job is queued in a worker and not at the gateway, since the gateway keeps no state and the client wants
its id at once. A worker's id names the resource but not its namespace. So for a model outside the gateway's
own namespace, `video_NAME_…` becomes `video_NAMESPACE.NAME_…` on its way to the client.
"""

import asyncio
import re
from functools import partial
from typing import Any

from aiohttp import web

from diffusion_operator.gateway.errors import Refusal
from diffusion_operator.gateway.intake import Intake
from diffusion_operator.gateway.model import Model
from diffusion_operator.gateway.proxy import Exchange
from diffusion_operator.gateway.upstream import Answer
from diffusion_operator.gateway.worker import Worker

_LABEL = "[-a-z0-9]{1,63}"
# The suffix is the job's time, its first worker's tag, and random bits.
_ID = re.compile(
    f"video_(?P<model>(?:{_LABEL}[.])?{_LABEL})_(?P<suffix>[0-9a-f]{{14}}(?P<tag>[0-9a-f]{{8}})[0-9a-f]{{32}})"
)
_LISTS_AT_ONCE = 16
_LIST_SECONDS = 10
_ALL_FULL_SECONDS = 2


def routes(intake: Intake) -> list[web.RouteDef]:
    job = partial(_about_job, intake)
    return [
        web.post("/v1/videos", partial(_create, intake)),
        web.get("/v1/videos", partial(_list, intake), allow_head=False),
        web.get("/v1/videos/{id}", job, allow_head=False),
        web.delete("/v1/videos/{id}", job),
        web.get("/v1/videos/{id}/content", job, allow_head=False),
    ]


async def _create(intake: Intake, request: web.Request) -> web.StreamResponse:
    async with intake.upload(request) as (exchange, _), exchange.deadline():
        await exchange.require_key()
        async with exchange.model.placing_job():
            while (answer := await exchange.to_any(partial(_least_loaded, exchange.model))).status == 429:
                await asyncio.sleep(_ALL_FULL_SECONDS)
        return _translated(exchange, answer)


async def _least_loaded(model: Model) -> Worker:
    while True:
        workers = await model.until(lambda: [each for each in model.workers.values() if each.takes_work])
        loads = await asyncio.gather(*(worker.read_load() for worker in workers))
        shares = {
            worker: load.requests / worker.capacity if load else 0
            for worker, load in zip(workers, loads, strict=True)
        }
        if serving := [worker for worker in workers if worker.takes_work]:
            return min(serving, key=shares.__getitem__)


async def _about_job(intake: Intake, request: web.Request) -> web.StreamResponse:
    """Any worker answers for any job of its resource, and the one that took the job is quickest."""
    job_id = _ID.fullmatch(request.match_info["id"])
    try:
        exchange = intake.exchange_with(request, job_id["model"].replace(".", "/") if job_id else "")
    except Refusal as refusal:
        raise (
            _not_found("It may have been deleted, or have expired.") if refusal.status == 404 else refusal
        ) from None
    assert job_id
    model, wants_content = exchange.model, request.path.endswith("/content")
    exchange.path = f"/v1/videos/{_workers_id(model, job_id['suffix'])}{'/content' * wants_content}"
    exchange.relays_body = wants_content

    def find() -> Worker | None:
        if not (model.has_pods or model.settings.shares_jobs):
            raise _not_found("Videos end with their worker, unless serving.jobStore.uri is set.")
        able = (w for w in model.workers.values() if w.takes_work or (w.answers and w.tag == job_id["tag"]))
        return min(able, key=lambda worker: worker.tag != job_id["tag"], default=None)

    async with exchange.deadline():
        await exchange.require_key()
        answer = await exchange.to_any(partial(model.until_awake, find))
        if not wants_content:
            return _translated(exchange, answer)
    return await exchange.relay(answer)


async def _list(intake: Intake, request: web.Request) -> web.StreamResponse:
    """The jobs of the model in the query, or else those of all models that run."""
    limit, order = request.query.get("limit", "20"), request.query.get("order", "desc")
    after = _ID.fullmatch(request.query.get("after", ""))
    if not (re.fullmatch("[0-9]{1,3}", limit) and int(limit) <= 100) or order not in ("asc", "desc"):
        raise Refusal(400, "limit must be at most 100, and order must be asc or desc.")
    if "after" in request.query and not after:
        raise Refusal(400, "after must be the id of a job.", param="after")
    named = request.query.get("model")
    exchanges, left_out = (
        ([intake.exchange_with(request, named)], False) if named else _all_that_run(intake, request)
    )
    at_once = asyncio.Semaphore(_LISTS_AT_ONCE)

    async def page(exchange: Exchange) -> dict[str, Any] | None:
        exchange.query = {"limit": limit, "order": order}
        exchange.query |= {"after": _workers_id(exchange.model, after["suffix"])} if after else {}
        try:
            async with at_once, asyncio.timeout(_LIST_SECONDS):
                return await _page_of(exchange)
        except TimeoutError:
            return None
        except Refusal as refusal:
            refusals.append(refusal)
            return None

    refusals: list[Refusal] = []
    pages = await asyncio.gather(*map(page, exchanges))
    if refusals and not any(pages):
        raise refusals[0]
    jobs = [job for each in pages if each for job in each["data"]]
    data = sorted(jobs, key=lambda job: job["id"].rpartition("_")[2], reverse=order == "desc")[: int(limit)]
    body = {
        "object": "list",
        "data": data,
        "first_id": data[0]["id"] if data else None,
        "last_id": data[-1]["id"] if data else None,
        "has_more": len(jobs) > len(data) or any(each and each["has_more"] for each in pages),
    }
    warning = '299 - "Some jobs may be missing. Ask for one model with ?model=, and while it is awake."'
    whole = not left_out and all(each and each["whole"] for each in pages)
    return web.json_response(body, headers={} if whole else {"Warning": warning})


def _all_that_run(intake: Intake, request: web.Request) -> tuple[list[Exchange], bool]:
    """The models to ask, and whether any was left out.

    A client's key goes to no model in another namespace unless the client has named it.
    """
    exchanges, left_out = [], False
    for model in intake.directory.models.values():
        if not (model.has_pods or model.settings.shares_jobs):
            continue
        if model.settings.needs_key and model.key.namespace != intake.directory.home:
            left_out = True
            continue
        exchanges.append(exchange := intake.exchange(request, model))
        if not model.settings.needs_key:
            exchange.headers.pop("Authorization", None)
    return exchanges, left_out


async def _page_of(exchange: Exchange) -> dict[str, Any]:
    """A page of one model's jobs. `whole` is false if the model may have jobs that no worker could list."""
    model = exchange.model
    await exchange.require_key()
    for worker in [worker for worker in model.workers.values() if worker.answers]:
        if answer := await exchange.send(worker):
            if answer.status != 200:
                raise Refusal(
                    answer.status, f"The worker of {model.name} did not list its jobs.", str(answer.code)
                )
            page = answer.json
            jobs = [_for_clients(model, job) for job in page["data"]]
            return {
                "data": jobs,
                "has_more": page["has_more"],
                "whole": "Warning" not in answer.reply.headers,
            }
    return {"data": [], "has_more": False, "whole": not (model.has_pods or model.settings.shares_jobs)}


def _translated(exchange: Exchange, answer: Answer) -> web.Response:
    return answer.with_json(
        _for_clients(exchange.model, answer.json) if answer.status == 200 else answer.json
    )


def _for_clients(model: Model, job: dict[str, Any]) -> dict[str, Any]:
    job_id = f"video_{model.name.replace('/', '.')}_{job['id'].rpartition('_')[2]}"
    return job | {"id": job_id} | ({"model": model.name} if "model" in job else {})


def _workers_id(model: Model, suffix: str) -> str:
    return f"video_{model.key.name}_{suffix}"


def _not_found(why: str) -> Refusal:
    return Refusal(404, f"No job has this id. {why}", "video_not_found", "video_id")
