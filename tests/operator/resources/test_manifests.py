import json
import re

import pytest
import yaml

from diffusion_api.fields import quantity
from diffusion_api.reasons import Failure
from diffusion_api.spec import Rollout, Spec
from diffusion_operator.deployment.resources import pod, workload
from diffusion_operator.deployment.resources.drift import covers
from diffusion_operator.deployment.resources.revision import ResolvedRevision
from diffusion_operator.deployment.resources.worker_template import TemplateSettings
from tests.operator.resources.templates import (
    FULL,
    KEYED,
    RESOURCE,
    claims_and_mounts,
    inputs,
    job_pod,
    template,
)
from tests.specs import MODEL
from tests.support import ROOT

GPU = "nvidia.com/gpu"
UNSIZED = FULL | {"resources": FULL["resources"] | {"auto": False}}


def test_the_template_is_the_last_one_that_is_recorded():
    """When it changes, record the new one in a further file. Upgrades are tested from each of them."""
    recorded = json.loads((ROOT / "tests/data/pod-templates-4.json").read_text())
    assert [template(), template(**FULL, **KEYED)] == recorded


def test_the_hash_of_the_inputs_is_the_one_that_deployments_have_stored():
    """If it changes, an upgrade that also changes the template restarts every worker."""
    assert [inputs().hash, inputs(**FULL, **KEYED).hash] == ["e246c8fbce24", "f90b90c08937"]


@pytest.mark.parametrize(
    "fields",
    [
        {"replicas": 2},
        {"autoscaling": {"maxReplicas": 2}},
        {"gateway": {"expose": True}},
        {"imagePullSecrets": [{"name": "a"}]},
        {"podTemplate": {"spec": {"hostname": "a"}}},
        {"resources": {"auto": False}},
        {"resources": {"requests": {"cpu": 1}}},
        {"resources": {"limits": {"cpu": 1}}},
        {"serving": {"limits": {"maxUploadPixels": 4096 * 4096}}},
        *(
            {"rollout": {field.alias: False if field.default is True else 77}}
            for field in Rollout.model_fields.values()
        ),
    ],
    ids=str,
)
def test_the_hash_of_the_inputs_changes_exactly_if_the_template_does(fields):
    assert (inputs(**fields).hash != inputs().hash) == (template(**fields) != template())


@pytest.mark.parametrize(
    ("fields", "devices"),
    [
        ({}, {"nvidia.com/gpu": 1}),
        ({"parallel": {"dataParallelSize": 2, "tensorParallelSize": 4}}, {"nvidia.com/gpu": 8}),
        (
            {"parallel": {"dataParallelSize": 2, "tensorParallelSize": 2, "contextParallelSize": 3}},
            {"nvidia.com/gpu": 12},
        ),
        ({"accelerator": {"type": "rocm"}}, {"amd.com/gpu": 1}),
        ({"accelerator": {"resourceName": "nvidia.com/mig-1g.10gb"}}, {"nvidia.com/mig-1g.10gb": 1}),
        ({"accelerator": {"type": "emulated"}}, {}),
    ],
)
def test_devices_are_requested_and_their_taint_tolerated(fields, devices):
    spec = template(**fields)["spec"]
    assert spec["containers"][0]["resources"] == {"requests": devices, "limits": devices}
    assert [toleration["key"] for toleration in spec["tolerations"]][:1] == list(devices)


@pytest.mark.parametrize("claim", ["store", "models"])
def test_the_store_is_writable_and_one_volume_even_beside_the_model(claim):
    spec = template(model={"uri": "pvc://models/a"}, hostStore={"claimName": claim})["spec"]
    claims, mounts = claims_and_mounts(spec)
    assert ({"claimName": claim} in claims, len(claims)) == (True, len({claim, "models"}))
    assert mounts == {"/mnt/claims/models": True, f"/mnt/claims/{claim}": None}


@pytest.mark.parametrize("offload", [{"mode": "auto"}, None])
def test_the_cache_is_mounted_without_downloads_only_if_it_keeps_measurements(offload):
    spec = template(model={"uri": "pvc://models/a", "cacheClaimName": "cache"}, offload=offload)["spec"]
    assert ({"claimName": "cache"} in claims_and_mounts(spec)[0]) == bool(offload)


def test_scaling_and_surge_leave_the_template_alone():
    assert template(replicas=9, rollout={"maxSurge": 3, "preflight": False}) == template()


def test_the_grace_period_covers_the_drain_and_a_requests_deadline():
    spec = template(rollout={"drainSeconds": 40}, serving={"requestTimeoutSeconds": 5000})["spec"]
    assert spec["terminationGracePeriodSeconds"] > 5040


OVERRIDE = {
    "metadata": {"labels": {"team": "x"}, "annotations": {"a": "b"}},
    "spec": {
        "runtimeClassName": "nvidia",
        "affinity": {"nodeAffinity": {"k": 1}, "podAntiAffinity": {"k": 2}},
        "tolerations": [{"key": "spot"}],
        "volumes": [{"name": "tmp", "hostPath": {"path": "/x"}}],
        "initContainers": [{"name": "copy"}, {"name": "mesh", "restartPolicy": "Always"}],
        "containers": [
            {"name": "log"},
            {"name": "worker", "env": [{"name": "A", "value": "1"}], "startupProbe": {"periodSeconds": 9}},
        ],
    },
}


def test_overrides_merge_by_list_keys():
    merged = template(podTemplate=OVERRIDE)
    spec, worker = merged["spec"], pod.worker_of(merged["spec"])
    assert merged["metadata"]["labels"] == template()["metadata"]["labels"] | {"team": "x"}
    assert [toleration["key"] for toleration in spec["tolerations"]] == ["nvidia.com/gpu", "spot"]
    assert spec["volumes"][0] == {"name": "tmp", "hostPath": {"path": "/x"}}
    assert [container["name"] for container in spec["containers"]] == ["worker", "log"]
    assert worker["env"][:-1] == pod.worker_of(template()["spec"])["env"]
    assert worker["env"][-1]["name"] == "A"
    assert (worker["startupProbe"]["periodSeconds"], worker["startupProbe"]["httpGet"]["path"]) == (
        9,
        "/readyz",
    )
    assert spec["runtimeClassName"] == "nvidia"


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ({"spec": []}, "podTemplate.spec must be a mapping"),
        ({"spec": {"containers": {"name": "worker"}}}, "containers must be a list"),
        ({"spec": {"containers": [{"image": "a"}]}}, r"containers\[0\] needs a name"),
        ({"spec": {"initContainers": [1]}}, r"initContainers\[0\] needs a name"),
        ({"spec": {"containers": [{"name": "worker", "image": "a"}]}}, "sets the worker's image"),
        ({"metadata": {"labels": {"app.kubernetes.io/instance": "b"}}}, "changes the label"),
    ],
)
def test_an_override_that_cannot_merge_is_named(override, words):
    with pytest.raises(Failure, match=f"^InvalidPodTemplate: .*{words}"):
        template(podTemplate=override)


def test_the_preflight_has_the_workers_volumes_and_prefers_its_node_but_has_no_device_or_sidecar():
    full, resolving = (job_pod(full, **UNSIZED, podTemplate=OVERRIDE)["spec"] for full in (True, False))
    workers = template(**FULL, podTemplate=OVERRIDE)["spec"]["volumes"]
    assert full["volumes"] == [volume for volume in workers if volume["name"] != "diffusion-live-config"]
    assert [container["name"] for container in full["initContainers"] + full["containers"]] == [
        "copy",
        "worker",
    ]
    assert "nvidia.com/gpu" not in str(full["containers"][0]["resources"])
    assert {"--fetch", f"--memory-limit={64 * 2**30}"} <= set(full["containers"][0]["args"])
    assert full["affinity"].keys() == {"nodeAffinity", "podAffinity"}
    assert "persistentVolumeClaim" not in str(resolving["volumes"])


def test_a_field_that_is_no_longer_wanted_counts_as_a_difference():
    def deployment(**fields):
        return workload.deployment(
            RESOURCE,
            Spec.model_validate(MODEL | fields),
            ResolvedRevision("image:1"),
            template(**fields),
        )

    assert covers(deployment(), deployment())
    assert not covers(deployment(imagePullSecrets=[{"name": "a"}]), deployment())


@pytest.mark.parametrize(
    ("live", "wanted", "covered"),
    [
        ({"a": 1, "added": 2}, {"a": 1, "b": [], "c": False, "d": {}}, True),
        (
            {"limits": {"cpu": "100m", "memory": "1Gi", "gpu": "2"}},
            {"limits": {"cpu": "0.1", "memory": "1024Mi", "gpu": 2}},
            True,
        ),
        ([{"name": "theirs"}, {"name": "a", "default": 1}], [{"name": "a"}], True),
        ({"replicas": 3}, {"replicas": 0}, False),
        ({"args": ["a", "b"]}, {"args": ["a"]}, False),
        (None, {"a": 1}, False),
    ],
)
def test_what_counts_as_applied(live, wanted, covered):
    assert covers(live, wanted) == covered


@pytest.mark.parametrize("resource", ["nvidia.com/mig-1g.10gb", "nvidia.com/gpu.shared"])
def test_a_slice_of_a_gpu_also_tolerates_the_usual_gpu_taint(resource):
    tolerations = template(accelerator={"resourceName": resource})["spec"]["tolerations"]
    assert [toleration["key"] for toleration in tolerations] == [resource, "nvidia.com/gpu"]


def test_scratch_volumes_do_not_keep_an_autoscaler_from_moving_the_pod():
    annotations = template(model={"uri": "hf://a/b"}, parallel={"dataParallelSize": 2})["metadata"][
        "annotations"
    ]
    assert annotations["cluster-autoscaler.kubernetes.io/safe-to-evict-local-volumes"] == "tmp,cache,shm"


def test_context_parallel_ranks_get_shared_memory():
    volumes = template(parallel={"contextParallelSize": 4})["spec"]["volumes"]
    (shared,) = (volume["emptyDir"] for volume in volumes if volume["name"] == "shm")
    assert quantity(shared["sizeLimit"]) == 2 * 2**30


def test_a_context_parallel_size_of_one_restarts_nobody():
    assert inputs(parallel={"contextParallelSize": 1}).hash == inputs().hash


def test_the_fs_group_can_be_left_to_openshift():
    on_pvc = {"model": {"uri": "pvc://models/a"}}
    assert "fsGroup" in template(**on_pvc)["spec"]["securityContext"]
    assert (
        "fsGroup" not in template(TemplateSettings(set_fs_group=False), **on_pvc)["spec"]["securityContext"]
    )


def test_a_preflight_without_a_pvc_has_no_fs_group():
    contexts = [job_pod(full, **UNSIZED)["spec"]["securityContext"] for full in (True, False)]
    assert ["fsGroup" in context for context in contexts] == [True, False]


@pytest.mark.parametrize(("given", "kept"), [("nvidia", None), ("nvidia-cdi", None), ("gvisor", "gvisor")])
def test_the_preflight_drops_a_gpu_runtime_and_keeps_a_sandbox(given, kept):
    assert job_pod(podTemplate={"spec": {"runtimeClassName": given}})["spec"].get("runtimeClassName") == kept


def test_the_preflight_has_the_workers_annotations_under_its_own():
    theirs = {"gke-gcsfuse/volumes": "true", "sidecar.istio.io/inject": "true"}
    annotations = job_pod(podTemplate={"metadata": {"annotations": theirs}})["metadata"]["annotations"]
    assert [annotations[name] for name in theirs] == ["true", "false"]


def test_the_charts_pod_template_lies_under_the_resources_own():
    def variables(**values):
        env = [{"name": name, "value": value} for name, value in values.items()]
        return {"containers": [{"name": "worker", "env": env}]}

    defaults = {"spec": {"runtimeClassName": "nvidia"} | variables(HTTPS_PROXY="chart", NO_PROXY="chart")}
    spec = template(TemplateSettings(defaults=defaults), podTemplate={"spec": variables(NO_PROXY="own")})[
        "spec"
    ]
    assert spec["runtimeClassName"] == "nvidia"
    assert [variable["value"] for variable in spec["containers"][0]["env"][-2:]] == ["chart", "own"]


def test_a_gpu_from_a_resource_claim_needs_no_device_plug_in():
    """This is the way that docs/clusters.md gives for Dynamic Resource Allocation."""
    page = (ROOT / "docs/clusters.md").read_text()
    (manifest,) = [
        yaml.safe_load(text)
        for text in re.findall(r"(?s)```yaml\n(.*?)```", page)
        if "resourceClaims" in text
    ]
    resources = template(**manifest["spec"])["spec"]["containers"][0]["resources"]
    assert resources == {"requests": {GPU: 0}, "limits": {GPU: 0}, "claims": [{"name": "gpu"}]}
    assert "claims" not in job_pod(**manifest["spec"])["spec"]["containers"][0]["resources"]


def worker_with(**fields):
    return {"spec": {"containers": [{"name": "worker"} | fields]}}


def test_the_charts_defaults_do_not_replace_what_the_resources_own_fields_set():
    limits, token = {"memory": "8Gi", "cpu": 4}, {"name": "HF_TOKEN", "value": "shared"}
    settings = TemplateSettings(defaults=worker_with(resources={"limits": limits}, env=[token]))
    worker = pod.worker_of(template(settings, **FULL)["spec"])
    assert worker["resources"]["limits"] == {GPU: 2, "memory": "64Gi", "cpu": 4}
    assert token not in worker["env"]


def test_a_users_own_api_key_variable_is_not_replaced_by_a_mounted_key():
    own = worker_with(env=[{"name": "DIFFUSION_API_KEY", "value": "own"}])
    assert ["API_KEY_FILE" in str(template(**KEYED, podTemplate=given)) for given in ({}, own)] == [
        True,
        False,
    ]


def test_the_preflight_has_no_apparmor_profile_for_a_sidecar():
    profiles = {
        f"container.apparmor.security.beta.kubernetes.io/{name}": "unconfined" for name in ("worker", "log")
    }
    annotations = job_pod(podTemplate=OVERRIDE | {"metadata": {"annotations": profiles}})["metadata"][
        "annotations"
    ]
    assert [name in annotations for name in profiles] == [True, False]


def test_the_preflight_checks_a_memory_limit_from_a_pod_template():
    checking = job_pod(podTemplate=worker_with(resources={"limits": {"memory": "340Mi"}}))
    assert f"--memory-limit={340 * 2**20}" in checking["spec"]["containers"][0]["args"]
