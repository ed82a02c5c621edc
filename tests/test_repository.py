"""What is generated is fresh, and what is shipped beside the code is valid."""

import json
import os
import re
import subprocess
import tomllib
from importlib import import_module
from types import SimpleNamespace

import pytest
import yaml
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from prometheus_client import generate_latest

from dev import generate, mkdocs_hooks
from diffusion_api import crd, manifests
from diffusion_api.reasons import Failure
from diffusion_gateway.metrics import Metrics as GatewayMetrics
from diffusion_operator.metrics import Metrics
from tests.support import ROOT, pixels_of, tool
from tests.worker import process

FILES = ROOT / "charts/diffusion-operator/files"
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_generated_files_are_fresh():
    stale = [path.name for path, text in generate.files().items() if path.read_text() != text]
    assert not stale, "run `make generate`"


def walk(schema, path):
    yield path, schema
    for name, child in schema.get("properties", {}).items():
        assert child.get("description"), f"{path}.{name} has no description"
        yield from walk(child, f"{path}.{name}")
    for key in {"items", "additionalProperties"} & schema.keys():
        yield from walk(schema[key], f"{path}[]")


@pytest.mark.parametrize("kind", crd.KINDS, ids=lambda kind: kind.name)
def test_every_field_is_described_and_bounded(kind):
    bounds = {
        "string": {"maxLength", "enum"},
        "array": {"maxItems"},
        "integer": {"maximum"},
        "number": {"maximum"},
    }
    for path, schema in walk(crd.root_schema(kind), ""):
        needed = {"maxProperties"} if "additionalProperties" in schema else bounds.get(schema.get("type"))
        counted_by_us = path.startswith(".status") and schema.get("type") == "integer"
        assert not needed or counted_by_us or needed & schema.keys(), path


def test_the_examples_and_the_docs_manifests_are_valid_without_warnings(tmp_path):
    for index, page in enumerate(PAGES):
        for number, block in enumerate(
            re.findall(r"(?s)\n(apiVersion: offload.*?)(?:```|EOF)", page.read_text())
        ):
            (tmp_path / f"{index}-{page.stem}-{number}.yaml").write_text(block)
    assert any(tmp_path.glob("*-platform-plugin-0.yaml")), "the pages in subfolders were missed"
    files = [*ROOT.glob("examples/*.yaml"), *ROOT.glob("examples/demo/*.yaml"), *tmp_path.iterdir()]
    found = [manifest for manifest in manifests.load(map(str, files)) if manifest.validation]
    assert len(found) >= 8
    assert [m.name for m in found if m.validation.errors or m.validation.warnings] == ["conflict"]


def test_the_docs_links_lead_somewhere():
    for page in PAGES:
        for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), (page.name, file)
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text()) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, (page.name, anchor)


@pytest.mark.parametrize(
    ("written", "built"),
    [
        ("[HTTP](../api.md#errors)", "[HTTP](../api.md#errors)"),
        ("[`a.yaml`](../../examples/a.yaml)", "`examples/a.yaml`"),
        ("[the README](../../README.md#documentation)", "the README (`README.md`)"),
    ],
)
def test_the_built_manual_shows_a_path_for_a_link_that_leaves_it(written, built):
    page = SimpleNamespace(file=SimpleNamespace(src_uri="how-to/a.md"))
    assert mkdocs_hooks.on_page_markdown(written, page) == built


def test_the_public_python_names_import_from_where_the_docs_say():
    rows = re.findall(r"(?m)^\| `(diffusion_[\w.]+)` \| (.*?) \|", (ROOT / "docs/public-api.md").read_text())
    assert len(rows) >= 4
    for module, names in rows:
        assert [name for name in re.findall(r"\w+", names) if not hasattr(import_module(module), name)] == []


def plug_in_blocks(language):
    return re.findall(f"(?s)```{language}\n(.*?)```", (ROOT / "docs/how-to/platform-plugin.md").read_text())


@pytest.mark.slow
def test_the_plug_in_of_the_docs_streams_the_toy_model(tmp_path):
    (tmp_path / "my_platform.py").write_text(plug_in_blocks("python")[0])
    # This is the metadata that pip would write when it installs the page's pyproject.toml.
    project = tomllib.loads(plug_in_blocks("toml")[0])["project"]
    (info := tmp_path / "my_platform-1.0.dist-info").mkdir()
    (info / "METADATA").write_text(f"Name: {project['name']}\nVersion: {project['version']}\n")
    ((group, entries),) = project["entry-points"].items()
    (info / "entry_points.txt").write_text("\n".join([f"[{group}]", *map(" = ".join, entries.items())]))
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    env = {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"}
    spec = yaml.safe_load(plug_in_blocks("yaml")[0])["spec"]

    with process.launched(tmp_path / "worker", spec, f"--claims-dir={ROOT / 'examples'}", env=env) as worker:
        pixels = pixels_of(worker.ready().draw(seed=1).json()["data"][0]["b64_json"])
        report = worker.http.get("/status").json()
    assert (report["platform"], report["fallbackReasons"]) == ("inline", [])
    assert sum(component["streamedBytes"] > 0 for component in report["components"]) == 3
    red, green, blue = pixels[32, 32]
    assert red > 2 * max(green, blue), "the middle of a red circle is not red"


def test_the_torch_device_of_the_docs_names_its_missing_package():
    names = {}
    exec(plug_in_blocks("python")[1], names)
    with pytest.raises(Failure, match=r"^AcceleratorMissing: .*torch_acme"):
        names["Acme"]()


def test_every_dependency_has_an_upper_bound_that_its_pins_satisfy():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    text = "".join(path.read_text() for path in ROOT.glob("requirements/*.txt"))
    script = (ROOT / "requirements/install-torch").read_text()
    ((torch, vision),) = re.findall(r"version=(\S+) vision=(\S+)", script)
    # `make gpu-check` may meet any torch from 2.11 on, and install-torch installs several builds of its pin.
    torches = ("2.11.0", "2.12.0", torch, f"{torch}+cpu", f"{torch}+cu126")
    pins = [*re.findall(r"(\S+)==(\S+)", text), *(("torch", version) for version in torches)]
    pins.append(("torchvision", vision))
    for group in (project["dependencies"], *project["optional-dependencies"].values()):
        for need in map(Requirement, group):
            versions = [version for name, version in pins if name == canonicalize_name(need.name)]
            assert any(bound.operator == "<" for bound in need.specifier), f"{need} has no upper bound"
            assert versions, f"{need} is not pinned: run requirements/lock"
            assert all(version in need.specifier for version in versions), (need, versions)


def test_every_operator_metric_that_the_chart_and_docs_name_exists():
    text = " ".join(path.read_text() for path in [*FILES.iterdir(), *PAGES])
    named = set(re.findall(r"diffusion_operator_\w+", text))
    assert len(named) > 3
    assert named <= set(
        re.findall(r"diffusion_operator_\w+", generate_latest(Metrics({}, int, int).registry).decode())
    )


def test_every_gateway_metric_that_the_chart_docs_and_examples_name_exists():
    text = " ".join(path.read_text() for path in [*FILES.iterdir(), *PAGES, *ROOT.glob("examples/*.yaml")])
    named = set(re.findall(r"diffusion_gateway_\w+", text))
    served = generate_latest(GatewayMetrics({}).registry).decode()
    assert len(named) > 3
    assert all(f"# TYPE {re.sub('_(sum|count|bucket)$', '', name)} " in served for name in named)


def test_promtool_accepts_the_alerts_and_the_dashboards_queries_and_a_stall_fires(tmp_path):
    queries = [
        panel["targets"][0]["expr"] for panel in json.loads((FILES / "dashboard.json").read_text())["panels"]
    ]
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
    (tmp_path / "panels.json").write_text(json.dumps({"groups": [{"name": "a", "rules": rules}]}))
    subprocess.run(
        [tool("promtool"), "check", "rules", FILES / "alerts.yaml", tmp_path / "panels.json"], check=True
    )
    series = 'diffusion_operator_condition{namespace="a",name="b",type="Stalled",reason="R"}'
    alert = {
        "exp_labels": {
            "namespace": "a",
            "name": "b",
            "type": "Stalled",
            "reason": "R",
            "severity": "warning",
        },
        "exp_annotations": {"summary": "a/b needs a person: R"},
    }
    case = {
        "interval": "1m",
        "input_series": [{"series": series, "values": "1x10"}],
        "alert_rule_test": [
            {"eval_time": "6m", "alertname": "DiffusionDeploymentStalled", "exp_alerts": [alert]}
        ],
    }
    (tmp_path / "test.json").write_text(
        json.dumps({"rule_files": [str(FILES / "alerts.yaml")], "tests": [case]})
    )
    subprocess.run([tool("promtool"), "test", "rules", tmp_path / "test.json"], check=True)


@pytest.mark.parametrize(
    ("observed", "true", "health"),
    [
        (2, "Ready", "Healthy"),
        (1, "Ready", "Progressing"),
        (2, "Reconciling", "Progressing"),
        (2, "Stalled", "Degraded"),
    ],
)
def test_the_argo_cd_health_check(observed, true, health):
    status = f"{{observedGeneration = {observed}, conditions = {{{{type = '{true}', status = 'True'}}}}}}"
    script = f"obj = {{metadata = {{generation = 2}}, status = {status}}} "
    script += "print(dofile('argocd-health.lua').status)"
    assert (
        subprocess.run([tool("lua"), "-e", script], cwd=FILES, capture_output=True, text=True).stdout
        == f"{health}\n"
    )
