"""diffusionctl plan: what a worker would do with a model or a pool, from configs and file headers."""

import json
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from diffusion_api import manifests, names, pool, uri
from diffusion_api.extras import needing_extra
from diffusion_api.fields import quantity
from diffusion_api.pool import PoolSpec
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Lora, Spec
from diffusion_api.validation import validate_spec
from diffusion_cli import plan_text

if TYPE_CHECKING:
    from diffusion_worker.sources.model_files import ModelFiles

_PCIE_4 = "25G"  # The bytes a second that PCIe 4.0 x16 gives in practice.
_CLAIMS_DIR = Path(names.CLAIMS_DIR)


def _parse_bytes(text: str) -> int:
    try:
        if (count := int(quantity(text))) > 0:
            return count
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is no quantity above 0. Write 24Gi or 25G, say.")


def _parse_seconds(text: str) -> float:
    with suppress(ValueError):
        if 1e-6 <= (seconds := float(text)) <= 1e6:
            return seconds
    raise typer.BadParameter(f"{text!r} is no number of seconds above 0. Write 0.25, say.")


def plan(
    file: Annotated[str, typer.Option("--filename", "-f", help="A manifest, or - for standard input.")],
    name: Annotated[str | None, typer.Option(help="Which resource, pool or member of the file.")] = None,
    gpu_memory: Annotated[
        int | None,
        typer.Option(parser=_parse_bytes, metavar="SIZE", help="Recommend an offload spec for such a GPU."),
    ] = None,
    link_rate: Annotated[
        int | None,
        typer.Option(
            parser=_parse_bytes, metavar="RATE", help=f"Bytes a second to the GPU. Default: {_PCIE_4}."
        ),
    ] = None,
    compute_seconds: Annotated[
        float | None,
        typer.Option(
            parser=_parse_seconds,
            metavar="SECONDS",
            help="One call of the DiT with all weights on the GPU. Shows step time against device memory.",
        ),
    ] = None,
    passes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=4,
            help="Calls of the DiT in a step, as guidance makes. Default: 2 if the model's defaults use "
            "true_cfg_scale, or else 1.",
        ),
    ] = None,
    model: Annotated[
        str | None, typer.Option(help="A folder, file or URI to read in place of model.uri.")
    ] = None,
    claims_dir: Annotated[Path, typer.Option(help="pvc://CLAIM/PATH is CLAIM/PATH here.")] = _CLAIMS_DIR,
    output: Annotated[Literal["text", "json"], typer.Option("--output", "-o", help="The format.")] = "text",
) -> None:
    """Will it fit, will it fall back, and how fast can it be? Exits with 1 if a worker would not start."""
    try:
        served = manifests.load_served(file, name)
    except Failure as failure:
        sys.exit(_with_hint(failure))
    rate = link_rate or int(quantity(served.spec.accelerator.link_rate or 0)) or _parse_bytes(_PCIE_4)
    if served.pool:
        if model or compute_seconds or passes:
            sys.exit("--model, --compute-seconds and --passes apply to one model. Pick a member with --name.")
        report = {"name": served.name, **_pool_report(served, served.pool, claims_dir, rate, gpu_memory)}
        models, as_text = report["members"], plan_text.pool_lines
    else:
        spec = served.spec
        try:
            if model:
                fields = spec.model_dump(exclude_unset=True)
                fields["model"]["uri"] = model if "://" in model else _file_uri(Path(model))
                spec = validate_spec(fields, Spec).require()
            figures = _plan_report(spec, claims_dir, rate, gpu_memory, compute_seconds, passes)
        except Failure as failure:
            sys.exit(_with_hint(failure) + _pvc_hint(spec, failure, takes_model=True))
        report = {"name": served.name, **figures}
        models, as_text = [report], plan_text.report_lines
        if compute_seconds and not report["stepTimes"]:
            typer.echo("--compute-seconds applies only to a DiT that is streamed, without useHsdp.", err=True)
    typer.echo(json.dumps(report, indent=2) if output == "json" else "\n".join(as_text(report)))
    if any(
        each["error"] or (each["recommendation"] and not each["recommendation"]["fits"]) for each in models
    ):
        raise typer.Exit(1)


def _with_hint(failure: Failure) -> str:
    """The message of a broken rule has its hint already."""
    hint = failure.reason.hint
    return str(failure) if hint in failure.message else f"{failure} {hint}"


def _file_uri(path: Path) -> str:
    """A file keeps its own name, which gives its format, even if it is a link to a blob in a Hub cache."""
    return f"file://{path.parent.resolve() / path.name if path.is_file() else path.resolve()}"


def _pvc_hint(spec: Spec, failure: Failure, takes_model: bool = False) -> str:
    """What to pass if the part that was not found is on a PVC."""
    on_pvc = [text for text in spec.model.uris if uri.parse(text).claim_to_mount and text in failure.message]
    if failure.reason is not Reason.MODEL_NOT_FOUND or not on_pvc:
        return ""
    or_model = " or --model" if takes_model and on_pvc == [spec.model.uri] else ""
    return f" Outside the cluster, pass --claims-dir{or_model}."


def _plan_report(
    spec: Spec,
    claims_dir: Path,
    link_rate: int,
    gpu_memory: int | None,
    compute_seconds: float | None,
    passes: int | None,
) -> dict[str, Any]:
    with _scratch_for_planning() as scratch:
        files, missing_lora = _headers(spec, claims_dir, scratch)
        _prepare_libraries([(spec, files)])
        # This import is slow, so it waits until the model has been found.
        from diffusion_worker.planner.plan_report import make_report

        report = make_report(spec, files, link_rate, gpu_memory, missing_lora, compute_seconds, passes)
        return report.model_dump(mode="json")


def _pool_report(
    served: manifests.Served, owner: PoolSpec, claims_dir: Path, link_rate: int, gpu_memory: int | None
) -> dict[str, Any]:
    """A member that cannot be read or planned fails alone, as it would in a worker."""
    specs = {name: pool.member_spec(owner, member) for name, member in served.models.items()}
    failures, found = dict(served.refused), {}
    with _scratch_for_planning() as scratch:
        for name, spec in specs.items():
            try:
                found[name] = _headers(spec, claims_dir, scratch / name)
            except Failure as failure:
                failures[name] = Failure(failure.reason, failure.message + _pvc_hint(spec, failure))
        _prepare_libraries([(specs[name], files) for name, (files, _) in found.items()])
        from diffusion_worker.planner.plan_report import CheckedPlan
        from diffusion_worker.planner.pool_report import make_pool_report

        plans: dict[str, CheckedPlan | Failure] = {}
        for name, (files, missing_lora) in found.items():
            try:
                plans[name] = CheckedPlan.of(specs[name], files, missing_lora)
            except Failure as failure:
                failures[name] = failure
        limit = int(quantity(owner.resources.limits.memory or 0)) or None
        return make_pool_report(plans | failures, limit, link_rate, gpu_memory).model_dump(mode="json")


@contextmanager
def _scratch_for_planning() -> Iterator[Path]:
    os.environ["USE_HUB_KERNELS"] = "0"
    with needing_extra("worker", "torch", "diffusers"):
        from diffusion_worker.compat.optional_imports import importing
    with tempfile.TemporaryDirectory() as scratch, importing():
        yield Path(scratch)


def _headers(spec: Spec, claims_dir: Path, scratch: Path) -> tuple["ModelFiles", Failure | None]:
    """The model's files as headers, and the failure to find its LoRAs if there was one."""
    with needing_extra("worker"):
        from diffusion_worker.sources import fetcher
        from diffusion_worker.sources.base import Folders
    folders = Folders(claims_dir, scratch / "cache")
    files = fetcher.fetch_headers(spec.model, folders, scratch / "model")
    try:
        loras = fetcher.sample_loras(_reachable_loras(spec, claims_dir), folders, scratch)
    except Failure as failure:
        return files, failure
    return replace(files, loras=loras), None


def _prepare_libraries(models: list[tuple[Spec, "ModelFiles"]]) -> None:
    from diffusion_worker.compat.optional_imports import optional_packages, prepare_libraries

    needed = (optional_packages(files.folders, spec.quantization) for spec, files in models)
    prepare_libraries(frozenset[str]().union(*needed))


def _reachable_loras(spec: Spec, claims_dir: Path) -> list[Lora]:
    """The spec's LoRAs, except those on a PVC that is not on this machine. It says which it leaves out."""
    reachable = []
    for lora in spec.model.loras:
        if (claim := uri.parse(lora.uri).claim_to_mount) and not (claims_dir / claim).is_dir():
            typer.echo(f"The LoRA {lora.name} is not checked: --claims-dir has no {claim}.", err=True)
        else:
            reachable.append(lora)
    return reachable
