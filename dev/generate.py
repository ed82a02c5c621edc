"""Writes the files that are generated from the code: `make generate`. A test fails when one is stale."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from diffusion_api import crd
from diffusion_api.reasons import Reason, ReasonKind
from diffusion_worker.pipelines.facts.known_models import KNOWN_MODELS, KnownModel

ROOT = Path(__file__).parent.parent
NOTICE = "Generated from api/ by `make generate`. Do not edit."
_MODELS_PAGE = ROOT / "docs/model-defaults.md"
_MODELS_NOTICE = (
    "<!-- The rest is generated from pipelines/facts/known_models.py by `make generate`. Do not edit. -->\n"
)
_CHART_METADATA = """\
  labels: {{- include "diffusion-operator.labels" . | nindent 4 }}
  {{- if .Values.crd.keep }}
  annotations:
    helm.sh/resource-policy: keep
    argocd.argoproj.io/sync-options: Delete=false
  {{- end }}
spec:
"""
_BOUNDS = {
    "minimum": "at least {}",
    "maximum": "at most {}",
    "maxLength": "at most {} characters",
    "maxItems": "at most {} items",
    "maxProperties": "at most {} keys",
}


def files() -> dict[Path, str]:
    definitions = {
        kind.plural: yaml.dump(crd.definition(kind), Dumper=_Dumper, sort_keys=False, width=110)
        for kind in crd.KINDS
    }
    templated = "---\n".join(
        text.replace("\nspec:\n", f"\n{_CHART_METADATA}", 1) for text in definitions.values()
    )
    return {
        **{ROOT / f"crds/{plural}.yaml": f"# {NOTICE}\n{text}" for plural, text in definitions.items()},
        ROOT / "charts/diffusion-operator/templates/crd.yaml": (
            f"{{{{- if .Values.crd.install }}}}\n# {NOTICE}\n{templated}{{{{- end }}}}\n"
        ),
        ROOT / "docs/reference.md": "\n".join(_reference()) + "\n",
        _MODELS_PAGE: "\n".join(_known_models()) + "\n",
    }


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True


def _reference() -> Iterator[str]:
    schemas, pool = (crd.root_schema(kind)["properties"] for kind in crd.KINDS)
    yield f"# Reference\n\n<!-- {NOTICE} -->\n"
    yield "This page lists every field and reason code of the `DiffusionDeployment` resource. Its API version"
    yield "is `offload.diffusion.dev/v1alpha1`, and its short name is `ddep`. Only `model.uri` is required."
    yield "`kubectl explain ddep.spec` gives the same descriptions. The fields of a `DiffusionPool`"
    yield "(short name `dpool`) [follow them](#diffusionpool-spec).\n"
    yield "[Concepts](concepts.md) explains the terms."
    for part in ("spec", "status"):
        yield f"\n## {part}\n\n| Field | Values | Meaning |\n|---|---|---|"
        yield from _rows(schemas[part], "", bounds=part == "spec")
    yield "\n## DiffusionPool spec\n\nNo field is required. [Pools](pools.md) explains them.\n"
    yield "| Field | Values | Meaning |\n|---|---|---|"
    yield from _rows(pool["spec"], "", bounds=True)
    yield "\n## DiffusionPool status\n\nIt has the [status](#status) fields that describe pods, and:\n"
    yield "| Field | Values | Meaning |\n|---|---|---|"
    added = {
        k: v for k, v in pool["status"]["properties"].items() if k not in schemas["status"]["properties"]
    }
    yield from _rows({"properties": added}, "", bounds=False)
    yield "\n## Reasons"
    for kind in ReasonKind:
        yield f"\n### {kind.value}\n\n| Reason | Meaning | What to do |\n|---|---|---|"
        yield from (_row(f"`{r}`", r.meaning, r.hint) for r in Reason if r.kind is kind)
        if kind is ReasonKind.REFUSAL:
            yield "\nThese combinations and values are refused too:\n"
            texts = {rule.text: rule.reason for each in crd.KINDS for rule in each.rules if rule.text}
            yield from (f"- `{reason}`: {_escaped(text)}" for text, reason in texts.items())
        if kind is ReasonKind.FALLBACK:
            yield "\nA worker exits with one of these reasons, instead of serving, if `fallbackPolicy` is"
            yield "`Fail` or if the ordinary loader cannot load the checkpoint either."


def _known_models() -> Iterator[str]:
    yield _MODELS_PAGE.read_text().partition(_MODELS_NOTICE)[0] + _MODELS_NOTICE
    yield "| Model | Recognised by | Steps | Guidance | Size | Frames | Frame rate | Source |"
    yield "|---|---|---|---|---|---|---|---|"
    for model in KNOWN_MODELS:
        values = model.settings
        guidance = " and ".join(f"{n:g}" for n in (values.guidance, values.guidance_2) if n is not None)
        others = ", ".join(f"`{name}: {str(value).lower()}`" for name, value in values.arguments.items())
        cells = (values.steps or others, guidance, values.size, values.frames, values.fps)
        source = " ".join(f"`{part}`" for part in model.source.split())
        yield f"| {' | '.join([model.name, _recognised_by(model), *(str(n or '') for n in cells), source])} |"


def _recognised_by(model: KnownModel) -> str:
    ways = [f"`{key}: {str(value).lower()}`" for key, value in {**model.index, **model.scheduler}.items()]
    if model.named:
        ways.append(f"a name like `{model.named.example}`")
    return ", or ".join(ways) or ("the DiT's config" if model.dit else "the pipeline's class")


def _rows(schema: crd.Schema, prefix: str, bounds: bool) -> Iterator[str]:
    for name, field in schema.get("properties", {}).items():
        values = _values(field)
        if bounds and "x-kubernetes-int-or-string" not in field:
            values = ", ".join(
                [values, *(text.format(field[key]) for key, text in _BOUNDS.items() if key in field)]
            )
        required = bounds and name in schema.get("required", ())
        yield _row(f"`{prefix}{name}`", values + (", required" if required else ""), field["description"])
        yield from _rows(field, f"{prefix}{name}.", bounds)
        for key, mark in (("items", "[]."), ("additionalProperties", ".NAME.")):
            yield from _rows(field.get(key, {}), f"{prefix}{name}{mark}", bounds)


def _values(field: crd.Schema) -> str:
    if "enum" in field:
        return ", ".join(f"`{value}`" for value in field["enum"])
    return f"list of {_values(field['items'])}" if "items" in field else field.get("type", "quantity")


def _row(*cells: str) -> str:
    return f"| {' | '.join(cell if cell.startswith('`') else _escaped(cell) for cell in cells)} |"


def _escaped(text: str) -> str:
    return re.sub(r"([*|]|(?<!\w)_)", r"\\\1", text)


if __name__ == "__main__":
    for path, content in files().items():
        path.write_text(content)
