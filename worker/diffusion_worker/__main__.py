"""diffusion-worker."""

import asyncio
import logging
import os
import socket
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from diffusion_api import config, manifests, names
from diffusion_api.extras import needing_extra
from diffusion_api.reasons import Failure, Reason
from diffusion_api.report import Finding, Report, Stage
from diffusion_api.spec import WorkerSpec

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def _commands() -> None:
    """Serve a diffusers pipeline, streaming its weights to the device."""
    logging.basicConfig(level=logging.WARNING, format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("diffusion_worker").setLevel(logging.INFO)


@app.command()
def serve(
    file: Annotated[
        str | None,
        typer.Option("--filename", "-f", help="A manifest. Default: the config from the operator."),
    ] = None,
    name: Annotated[str | None, typer.Option(help="Which resource, if the file has several.")] = None,
    host: Annotated[
        str, typer.Option(help="The address to listen on. '::' is all, of both families.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 picks a free one.")] = names.WORKER_PORT,
    claims_dir: Annotated[Path, typer.Option(help="pvc://CLAIM/PATH is CLAIM/PATH here.")] = Path(
        names.CLAIMS_DIR
    ),
    cache_dir: Annotated[Path, typer.Option(help="Where hf:// models are kept.")] = Path(
        "~/.cache/diffusion-operator"
    ),
    drain_seconds: Annotated[float, typer.Option(min=0, help="How long to take requests after SIGTERM.")] = 0,
    termination_log: Annotated[
        Path | None, typer.Option(help="A file that always holds the latest report.")
    ] = None,
) -> None:
    """Run one worker. It needs no cluster."""
    with needing_extra("worker", "torch", "diffusers"):
        from diffusion_worker.serving import server
        from diffusion_worker.serving.supervisor import Supervisor
        from diffusion_worker.weights.sources import Folders
    try:
        name, spec = _read_spec(file, name)
        api_key = _api_key(spec)
    except Failure as failure:
        report = Report(stage=Stage.STARTING, error=Finding.of(failure), fallback_reasons=[])
        if termination_log:
            termination_log.write_bytes(report.termination_message())
        _exit(Finding.of(failure))
    listener = _listen(host, port)
    supervisor = Supervisor(spec, Folders(claims_dir, cache_dir.expanduser()), termination_log)
    if error := asyncio.run(server.serve(name, supervisor, listener, api_key, drain_seconds)):
        _exit(error)
    os._exit(0)


def _read_spec(file: str | None, name: str | None) -> tuple[str, WorkerSpec]:
    if file is None:
        if names.CONFIG_VARIABLE not in os.environ:
            raise typer.BadParameter("outside a cluster, name a manifest.", param_hint="-f")
        return config.decode(os.environ[names.CONFIG_VARIABLE])
    found = [(m, m.verdict) for m in manifests.load([file]) if m.verdict and name in (None, m.name or name)]
    if len(found) != 1:
        message = (
            f"{file} has {len(found)} {names.KIND}s{f' named {name}' if name else ''}. Pick one with --name."
        )
        raise Failure(Reason.INVALID_MANIFEST, message)
    manifest, verdict = found[0]
    for problem in (*verdict.problems[:1], *verdict.warnings):
        typer.echo(f"{manifest.locate(problem)}: {problem.message if verdict.spec else 'refused'}", err=True)
    return manifest.name, verdict.require()


def _api_key(spec: WorkerSpec) -> str | None:
    key = os.environ.get(names.API_KEY_VARIABLE, "").strip()  # `echo key | base64` adds a newline.
    if spec.serving.api_key_secret_ref and not key:
        message = f"serving.apiKeySecretRef is set, but the key ({names.API_KEY_VARIABLE}) is empty."
        raise Failure(Reason.CONTAINER_CONFIG_ERROR, message)
    return key or None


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
    typer.echo(f"Listening on {host} port {listener.getsockname()[1]}", err=True)
    return listener


def _exit(error: Finding) -> NoReturn:
    typer.echo(f"{error.reason}: {error.message} {error.hint}", err=True)
    with suppress(OSError):
        sys.stdout.flush()
    os._exit(1)  # An orderly exit would wait for a download's threads.


def main() -> None:
    app()


if __name__ == "__main__":
    main()
