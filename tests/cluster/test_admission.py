"""The API server, diffusionctl and the operator give one verdict."""

import json
import re
import subprocess
from collections import Counter
from contextlib import ExitStack

import httpx
import pytest

from diffusion_api import crd, manifests
from diffusion_api.pool_rules import MEMBER_RULES, POOL_RULES
from diffusion_api.rules import RULES
from diffusion_api.spec import Spec
from diffusion_api.validation import validate_pool_spec, validate_spec
from diffusion_kube.resource import POOL, RESOURCE
from tests.generated_specs import POOL_SCHEMA, generate
from tests.saved_forms import ACCEPTED, REFUSED, save
from tests.specs import CASES, FURTHER_CASES, MODEL, resource
from tests.support import eventually, tool


def as_kubectl_sends(spec):
    """Without null fields, and with 2.0 as 2."""
    return json.loads(
        json.dumps(spec),
        object_hook=lambda fields: {key: value for key, value in fields.items() if value is not None},
        parse_float=lambda text: int(float(text)) if float(text).is_integer() else float(text),
    )


def submit(api, spec, kind=RESOURCE):
    query = {"dryRun": "All", "fieldValidation": "Strict"}
    body = resource("a", as_kubectl_sends(spec)) | {"kind": kind.name}
    response = api.post(kind.path("default"), params=query, json=body)
    assert response.status_code in (201, 400, 422), response.text
    return response


def check_cases(api):
    for case in CASES + FURTHER_CASES:
        response = submit(api, MODEL | case["spec"])
        assert response.is_success == case["valid"], (case, response.text)
        if "policy" in case:  # What is stored still means the same.
            assert validate_spec(response.json()["spec"], Spec).policy.plain() == case["policy"], case
        elif case["reason"] not in (None, "InvalidField"):
            assert f" {case['reason']}: " in response.json()["message"], (case, response.text)


def test_every_case_gets_its_verdict(cluster):
    check_cases(cluster.api)


def test_generated_specs_get_the_same_verdict_and_rules_as_in_python(cluster):
    outcomes, messages = Counter(), {rule.message for rule in RULES}
    for seed in range(2000):
        spec = generate(seed)
        verdict, response = validate_spec(spec, Spec), submit(cluster.api, spec)
        assert response.is_success == (not verdict.errors), (seed, verdict.errors, response.text)
        ours = {problem.message for problem in verdict.errors}
        if response.is_success:
            assert validate_spec(response.json()["spec"], Spec).spec == verdict.spec, seed
        elif ours <= messages:
            assert {m for m in messages if m in response.json()["message"]} == ours, (seed, response.text)
        outcomes.update(["valid"] if response.is_success else ours if ours <= messages else ["shape"])
    assert min(outcomes["valid"], outcomes["shape"]) > 150
    assert set(outcomes) >= {rule.message for rule in RULES if not rule.text}


def check_same_rules(verdict, response, rules, seed):
    ours, messages = {problem.message for problem in verdict.errors}, {rule.message for rule in rules}
    assert response.is_success == (not ours), (seed, ours, response.text)
    if ours and ours <= messages:
        assert {m for m in messages if m in response.json()["message"]} == ours, (seed, response.text)


def test_generated_pools_and_members_get_the_same_verdict_and_rules_as_in_python(cluster):
    for seed in range(150):
        spec = generate(seed, POOL_SCHEMA)
        check_same_rules(validate_pool_spec(spec), submit(cluster.api, spec, POOL), POOL_RULES, seed)
        spec = generate(seed) | {"pool": {"name": "shared"}}
        check_same_rules(validate_spec(spec, Spec), submit(cluster.api, spec), RULES + MEMBER_RULES, seed)
    assert submit(cluster.api, MODEL | {"pool": {"name": "shared"}}).is_success


def test_a_member_cannot_be_scaled(space):
    member = resource("a", MODEL | {"pool": {"name": "absent"}})
    space.kubectl("apply -f -", input=json.dumps(member))
    assert "PoolOwnsField" in space.kubectl("scale ddep a --replicas=2", check=False).stderr


@pytest.mark.exhaustive
def test_saved_forms_get_kubectls_verdict(cluster, tmp_path):
    for form, (content, *_) in (ACCEPTED | REFUSED).items():
        path = save(tmp_path, content)
        done = cluster.kubectl(f"apply --dry-run=server -o json -f {path}", check=False)
        assert (done.returncode == 0) == (form in ACCEPTED), (form, done.stderr)
        if form in ACCEPTED:
            stored = json.loads(done.stdout)
            theirs = [item["spec"] for item in stored.get("items", [stored]) if "spec" in item]
            ours = [found.validation.spec for found in manifests.load([str(path)]) if found.validation]
            assert ours == [Spec.model_validate(spec) for spec in theirs], form


def test_what_kubectl_get_prints_is_valid(space, tmp_path):
    space.deploy("a", replicas=0)
    space.wait("a")
    for output in ("yaml", "json"):
        path = save(tmp_path, space.kubectl(f"get ddep -o {output} --show-managed-fields").stdout)
        assert [(found.name, found.validation.errors) for found in manifests.load([str(path)])] == [("a", ())]


def test_kubectl_explains_a_field_with_its_default(cluster):
    text = cluster.kubectl("explain ddep.spec.offload.layerOptions.dit.weightTransfer").stdout
    assert "context-parallel ranks. Default: rank-local." in re.sub(r"\s+", " ", text)


@pytest.fixture
def oldest_api(cluster, tmp_path):
    """An API server of the oldest supported version, on the loopback of the cluster's network."""
    (tmp_path / "tokens.csv").write_text("token,admin,1,system:masters\n")
    key = cluster.folder / "sa.key"
    server = [
        *(tool("kube-apiserver"), "--bind-address=127.0.0.1", "--secure-port=6444", f"--cert-dir={tmp_path}"),
        *("--etcd-servers=http://127.0.0.1:2379", "--etcd-prefix=/oldest", "--endpoint-reconciler-type=none"),
        *(f"--token-auth-file={tmp_path}/tokens.csv", "--service-account-issuer=https://oldest.invalid"),
        *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
    ]
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(server, stderr=subprocess.DEVNULL))
        stack.callback(process.kill)
        headers = {"Authorization": "Bearer token"}
        api = stack.enter_context(
            httpx.Client(base_url="https://127.0.0.1:6444", verify=False, headers=headers, trust_env=False)
        )

        eventually(lambda: api.get("/readyz").is_success)
        yield api


def test_the_crd_loads_and_judges_alike_on_the_oldest_kubernetes(oldest_api):
    assert oldest_api.get("/version").json()["minor"].startswith("31")
    for kind in crd.KINDS:
        created = oldest_api.post(
            "/apis/apiextensions.k8s.io/v1/customresourcedefinitions", json=crd.definition(kind)
        )
        assert created.is_success, created.text
    eventually(lambda: oldest_api.get(RESOURCE.path("default")).is_success)
    check_cases(oldest_api)


def test_a_resource_that_breaks_a_rule_on_resources_stays_editable_once_it_is_stored(space):
    space.deploy("a", replicas=0, resources={"limits": {"memory": "512m"}}, podTemplate={})
    space.edit("a", podTemplate=None)
    space.wait("a", "Stalled", "InvalidField", "below 1Mi")
