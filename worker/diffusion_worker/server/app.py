"""Builds the worker's FastAPI app: its middleware and its error handlers. The routes are in `routes.py`."""

from importlib.metadata import version

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from diffusion_api.api_keys import ApiKeys
from diffusion_worker.executor.supervisor import Supervisor
from diffusion_worker.protocol import CANCELLED_STATUS, RequestError
from diffusion_worker.server.body_transfer import BodyTransferMiddleware
from diffusion_worker.server.errors import error_response
from diffusion_worker.server.jobs.routes import RETRY_SECONDS
from diffusion_worker.server.jobs.setup import JobSetup
from diffusion_worker.server.load import LoadMiddleware, LoadTracker
from diffusion_worker.server.middleware import ApiMiddleware
from diffusion_worker.server.routes import add_routes
from diffusion_worker.server.tracing import TracingMiddleware, trace_of

_CLIENT_GONE = RequestError(CANCELLED_STATUS, "The client has gone.")


def create_app(
    name: str, supervisor: Supervisor, api_keys: ApiKeys | None, job_setup: JobSetup | None = None
) -> FastAPI:
    app = FastAPI(title=f"diffusion-worker: {name}", version=version("diffusion-operator"), redoc_url=None)
    job_setup = job_setup or JobSetup.open(name, supervisor.spec)
    tracker = LoadTracker(name, job_setup.tag, supervisor)
    # A request passes through these from the last to the first.
    app.add_middleware(LoadMiddleware, tracker=tracker)
    app.add_middleware(ApiMiddleware, supervisor=supervisor, api_keys=api_keys)
    app.add_middleware(TracingMiddleware, metrics=supervisor.metrics)
    app.add_middleware(BodyTransferMiddleware, supervisor=supervisor)
    _add_error_handlers(app, supervisor)
    add_routes(app, name, supervisor, job_setup, tracker)
    return app


def _add_error_handlers(app: FastAPI, supervisor: Supervisor) -> None:
    @app.exception_handler(RequestError)
    async def refused(http_request: Request, error: RequestError) -> Response:
        trace_of(http_request.scope).error_code = error.code
        seconds = RETRY_SECONDS.get(error.code) or supervisor.retry_after()
        return error_response(error, {"Retry-After": str(seconds)} if error.status in (429, 503) else None)

    @app.exception_handler(HTTPException)
    async def unrouted(http_request: Request, error: HTTPException) -> Response:
        return error_response(RequestError(error.status_code, error.detail), dict(error.headers or {}))

    @app.exception_handler(ClientDisconnect)
    async def gone(http_request: Request, error: ClientDisconnect) -> Response:
        return error_response(_CLIENT_GONE)
