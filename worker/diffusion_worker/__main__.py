"""The `diffusion-worker` command.

`serve` runs a worker, `preflight` checks a spec without a device, and `job-server` keeps video jobs.
"""

import asyncio
import logging
import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Annotated, NoReturn

import typer
from pydantic import ValidationError

from diffusion_api import config, logs, manifests, names, pins
from diffusion_api.api_keys import ApiKeys
from diffusion_api.extras import needing_extra
from diffusion_api.live_config import ModelEntry
from diffusion_api.reasons import Failure
from diffusion_api.report import Finding, Report, Stage
from diffusion_api.spec import JobStore, WorkerSpec
from diffusion_worker.compat.optional_imports import importing

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
log = logging.getLogger("diffusion_worker")


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"diffusion-worker {version('diffusion-operator')}")
        raise typer.Exit


@app.callback()
def _commands(
    _: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Serve a diffusers pipeline, streaming its weights to the device."""


File = Annotated[
    str | None, typer.Option("--filename", "-f", help="A manifest. Default: the operator's config.")
]
Name = Annotated[str | None, typer.Option(help="Which resource, if the file has several.")]
Host = Annotated[str, typer.Option(help="The address to listen on. '::' is every one.")]
Port = Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")]
ClaimsDir = Annotated[Path, typer.Option(help="pvc://CLAIM/PATH is CLAIM/PATH here.")]
CacheDir = Annotated[Path, typer.Option(help="Where downloads are kept.")]
Pinned = Annotated[
    str | None,
    typer.Option(
        "--pins",
        help="Commits for the other hf:// URIs that can move, sorted by URI, with commas. "
        "Then URI=COMMIT for each repository that a modular index names.",
    ),
]
TerminationLog = Annotated[Path | None, typer.Option(help="A file that gets the latest report.")]
LogLevel = Annotated[
    logs.LogLevel,
    typer.Option(envvar=names.LOG_LEVEL_VARIABLE, case_sensitive=False, help="The lowest level to log."),
]
LogFormat = Annotated[
    logs.LogFormat,
    typer.Option(envvar=names.LOG_FORMAT_VARIABLE, case_sensitive=False, help="json: one object a line."),
]
_CLAIMS_DIR = Path(names.CLAIMS_DIR)
_CACHE_DIR = Path("~/.cache/diffusion-operator")


@app.command()
def serve(
    file: File = None,
    name: Name = None,
    host: Host = "127.0.0.1",
    port: Port = names.WORKER_PORT,
    claims_dir: ClaimsDir = _CLAIMS_DIR,
    cache_dir: CacheDir = _CACHE_DIR,
    commit: Annotated[str | None, typer.Option(help="The commit that an hf:// model is pinned to.")] = None,
    pinned: Pinned = None,
    drain_seconds: Annotated[float, typer.Option(min=0, help="How long to take requests after SIGTERM.")] = 0,
    jobs_dir: Annotated[
        Path | None,
        typer.Option(
            envvar=names.JOBS_DIR_VARIABLE,
            help="The folder for video jobs, with no job store or job server. Default: a temporary one.",
        ),
    ] = None,
    termination_log: TerminationLog = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Run one worker, for a lone resource or a pool. It needs no cluster, and follows changes to its file."""
    _start_log(log_level, log_format)
    with needing_extra("worker", "torch", "diffusers"), importing():
        from diffusion_worker.jobs.setup import JobSetup, store_name
        from diffusion_worker.sources.base import Folders
        from diffusion_worker.supervisor.origin import Origin
    _log_version()
    with _exiting_on_failure(Stage.STARTING, termination_log):
        if file is not None:
            origin = Origin.of_manifest(file, name, commit, pins.decode(pinned))
        else:
            _require_variable(names.CONFIG_VARIABLE, names.POOL_CONFIG_VARIABLE)
            origin = Origin.of_pod(commit, pins.decode(pinned))
        if origin.is_pool and (commit or pinned):
            raise typer.BadParameter(
                "a pool takes none. Name commits in its members' URIs.", param_hint="--commit"
            )
        api_keys = _api_keys(origin.spec)
        store = store_name(origin.name, origin.is_pool)
        jobs = JobSetup.open(store, origin.spec.serving.job_store, claims_dir, jobs_dir)
    if origin.is_pool:
        log.info("Pool", extra=logs.fields(name=origin.name))
    else:
        log.info("Model", extra=logs.fields(name=origin.name, uri=origin.config.model.uri))
    listener = _listen(host, port)
    supervisor = origin.supervisor(Folders(claims_dir, cache_dir.expanduser()), termination_log)

    async def serving() -> Finding | None:
        supervisor.start_ranks()
        with needing_extra("worker"), importing():
            from diffusion_worker.server import lifecycle
        return await lifecycle.serve(supervisor, listener, api_keys, drain_seconds, jobs, origin.source)

    if failure := asyncio.run(serving()):
        _exit(failure)
    os._exit(0)


@app.command()
def preflight(
    file: File = None,
    name: Name = None,
    claims_dir: ClaimsDir = _CLAIMS_DIR,
    cache_dir: CacheDir = _CACHE_DIR,
    fetch: Annotated[bool, typer.Option("--fetch", help="Download the model, not only its headers.")] = False,
    resolve_only: Annotated[
        bool, typer.Option("--resolve-only", help="Only find its commits. A modular pipeline is checked too.")
    ] = False,
    pinned: Pinned = None,
    memory_limit: Annotated[
        int | None, typer.Option(help="The bytes of host memory that a worker gets.")
    ] = None,
    termination_log: TerminationLog = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Print the report that a worker would give, or fail as it would. It needs no device."""
    _start_log(log_level, log_format)
    with needing_extra("worker", "torch", "diffusers"):
        from diffusion_worker.jobs.setup import JobSetup
        from diffusion_worker.planner import preflight as checks
        from diffusion_worker.sources.base import Folders
    _log_version()
    with _exiting_on_failure(Stage.PLANNING, termination_log), importing():
        name, spec = _read_spec(file, name)
        _api_keys(spec)
        folders = Folders(claims_dir, cache_dir.expanduser())
        if resolve_only:
            report = checks.resolve_commit(spec, folders, pins.decode(pinned))
        else:
            if spec.serving.job_store.uri:
                asyncio.run(JobSetup.open(name, spec.serving.job_store, claims_dir).store.check())
            report = checks.check(spec, folders, fetch, memory_limit, pins.decode(pinned))
    # The operator knows an image that follows the live config by this field.
    report = report.model_copy(update={"live_digest": ModelEntry.of(name, spec).digest})
    if termination_log:
        termination_log.write_bytes(report.termination_message())
    typer.echo(report.to_json())


@app.command()
def job_server(
    name: Annotated[str, typer.Option(help="The name of the resource.")],
    is_pool: Annotated[bool, typer.Option("--pool", help="The resource is a DiffusionPool.")] = False,
    job_store: Annotated[str, typer.Option(help="Its serving.jobStore, as JSON.")] = "{}",
    jobs_dir: Annotated[
        Path | None, typer.Option(help="The folder that is its job store, if it has no jobStore.uri.")
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = names.WORKER_PORT,
    claims_dir: ClaimsDir = _CLAIMS_DIR,
    termination_log: TerminationLog = None,
    log_level: LogLevel = "info",
    log_format: LogFormat = "text",
) -> None:
    """Keep one resource's video jobs, and answer for them while it has no worker. It needs no device."""
    _start_log(log_level, log_format)
    with needing_extra("worker"):
        from diffusion_worker.server.job_server import JobServer
    try:
        settings = JobStore.model_validate_json(job_store)
    except ValidationError as error:
        first = error.errors()[0]
        problem = ": ".join([*map(str, first["loc"]), first["msg"]])
        raise typer.BadParameter(f"{problem}.", param_hint="--job-store") from None
    _log_version()
    with _exiting_on_failure(Stage.STARTING, termination_log):
        api_keys = ApiKeys.from_environment(os.environ, required=names.API_KEY_VARIABLE in os.environ)
        server = JobServer(name, settings, claims_dir, jobs_dir, api_keys, is_pool)
    asyncio.run(server.serve(_listen(host, port)))
    os._exit(0)  # An orderly exit would wait for the threads of a store that hangs.


def _start_log(level: logs.LogLevel, log_format: logs.LogFormat) -> None:
    """Set up this process's log, and the variables from which the ranks set up theirs."""
    os.environ.update({names.LOG_LEVEL_VARIABLE: level, names.LOG_FORMAT_VARIABLE: log_format})
    logs.configure("diffusion_worker", level, log_format)


def _log_version() -> None:
    log.info("Starting diffusion-worker", extra=logs.fields(version=version("diffusion-operator")))


def _announce(level: int, text: str) -> None:
    """Print a line that scripts read. It appears at every log level, and in text it has no prefix."""
    if os.environ.get(names.LOG_FORMAT_VARIABLE) == "json":
        log.handle(log.makeRecord(log.name, level, __file__, 0, text, (), None))
    else:
        typer.echo(text, err=True)


@contextmanager
def _exiting_on_failure(stage: Stage, termination_log: Path | None) -> Iterator[None]:
    """On a Failure, write it to the termination log, print it, and exit."""
    try:
        yield
    except Failure as failure:
        if termination_log:
            report = Report(stage=stage, error=Finding.of(failure), fallback_reasons=[])
            termination_log.write_bytes(report.termination_message())
        _exit(Finding.of(failure))


def _read_spec(file: str | None, name: str | None) -> tuple[str, WorkerSpec]:
    if file is None:
        _require_variable(names.CONFIG_VARIABLE)
        return config.decode(os.environ[names.CONFIG_VARIABLE])
    return manifests.load_one(file, name)


def _require_variable(*variables: str) -> None:
    if os.environ.keys().isdisjoint(variables):
        raise typer.BadParameter("outside a cluster, name a manifest.", param_hint="-f")


def _api_keys(spec: WorkerSpec) -> ApiKeys | None:
    return ApiKeys.from_environment(os.environ, required=spec.serving.api_key_secret_ref is not None)


def _listen(host: str, port: int) -> socket.socket:
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server(
            (host, port), family=family, backlog=2048, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise typer.BadParameter(
            f"cannot listen on {host}:{port}: {error.strerror}.", param_hint="--port"
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Connections inherit it.
    _announce(logging.INFO, f"Listening on {host} port {listener.getsockname()[1]}")
    return listener


def _exit(error: Finding) -> NoReturn:
    _announce(logging.ERROR, f"{error.reason}: {error.message} {error.hint}")
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(1)  # An orderly exit would wait for a download's threads.


def main() -> None:
    app()


if __name__ == "__main__":
    main()
