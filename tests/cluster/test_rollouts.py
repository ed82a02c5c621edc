"""Changes that replace workers: no request is lost, one commit is served, and upgrades go one at a time."""

import itertools
import json
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from diffusion_kube.objects import DEPLOYMENT, JOB, POD, annotation
from diffusion_operator.deployment.resources.metadata import PINS, UPGRADING_LABEL
from diffusion_worker.sources.pipeline_index import MODULAR_INDEX
from tests.cluster.harness import ADDRESS, WORKER_IMAGE, requests_of, stand_in, worker_env
from tests.mock_hub import REPO, Hub, contents
from tests.support import TOY, eventually


def test_a_spec_change_and_an_eviction_lose_no_request(space):
    space.deploy("a", replicas=2, rollout={"drainSeconds": 5}, **stand_in(0.25))
    space.wait("a", readyReplicas=2)
    url, stop = f"{space.serving_url('a')}/v1/images/generations", threading.Event()

    def steadily():
        with httpx.Client(trust_env=False, timeout=600) as client:  # It keeps its connection alive.
            rounds = itertools.takewhile(lambda _: not stop.wait(0.5), itertools.count())
            return [client.post(url, json={"prompt": "a", "size": "16x16"}).status_code for _ in rounds]

    def slowly(address):
        started, body = time.monotonic(), {"prompt": "a", "size": "16x16", "num_inference_steps": 130}
        response = httpx.post(
            f"http://{address}:8000/v1/images/generations", json=body, trust_env=False, timeout=600
        )
        return response.status_code, time.monotonic() - started > 30

    with ThreadPoolExecutor() as pool:
        old = space.workers("a")
        victim = next(iter(old.values()))
        slow = pool.submit(slowly, victim["status"]["podIP"])
        eventually(lambda: requests_of(victim))
        clients = [pool.submit(steadily) for _ in range(3)]
        try:
            name = victim["metadata"]["name"]
            eviction = {"apiVersion": "policy/v1", "kind": "Eviction", "metadata": {"name": name}}
            space.api.post(f"{POD.path(space.name)}/{name}/eviction", json=eviction).raise_for_status()
            eventually(lambda: name not in [worker["pod"] for worker in space.wait("a")["workers"]])
            space.edit("a", offload={"pinMemory": False})
            space.wait("a", readyReplicas=2)
            eventually(lambda: len(space.find(POD, "a")) == 2)
        finally:
            stop.set()
        assert slow.result(600) == (200, True)
        assert [set(client.result(600)) for client in clients] == [{200}] * 3
    assert not space.workers("a").keys() & old.keys()


@pytest.mark.exhaustive
def test_a_gated_model_waits_for_its_token_and_stays_at_one_commit(space):
    cache = space.cluster.folder.parent / "cache"
    cache.mkdir()
    cache.chmod(0o777)
    space.claim("cache", cache)
    with Hub(contents(TOY), ADDRESS) as hub:
        hub.token, first = "hf_secret", hub.main
        model = {"uri": f"hf://{REPO}", "tokenSecretRef": {"name": "hub"}, "cacheClaimName": "cache"}
        space.deploy("a", model=model, rollout={"preflight": True}, **worker_env(HF_ENDPOINT=hub.url))
        space.wait("a", "Reconciling", "ContainerConfigError", '"hub" not found')
        space.create("secrets", "hub", stringData={"token": "hf_wrong"})
        assert "hf_wrong" not in str(space.wait("a", "Stalled", "ModelAccessDenied", "gated"))
        hub.hold = ("transformer/diffusion_pytorch_model.safetensors", 1_500_000)
        space.cluster.patch(
            f"/api/v1/namespaces/{space.name}/secrets/hub", {"stringData": {"token": hub.token}}
        )
        eventually(hub.held.is_set)
        assert not space.find(JOB, "a")
        hub.publish(contents(TOY))
        hub.resume.set()
        space.wait("a")

        hub.status, hub.downloads = 503, []  # The second replica starts from the claim.
        space.edit("a", replicas=2)
        status = space.wait("a", readyReplicas=2)
    assert [worker["revision"] for worker in status["workers"]] == [first] * 2
    logs = space.kubectl("logs -l app.kubernetes.io/instance=a --tail=-1").stdout
    assert hub.token not in str([status, logs, space.find(POD, "a")])


@pytest.mark.parametrize("until", ["pinned", "ready"])
@pytest.mark.sample("pinned")
def test_a_repository_that_an_index_on_a_pvc_names_is_pinned(space, saved, until):
    folder = shutil.copytree(saved("modular-flux"), space.cluster.folder.parent / "models" / until)
    index = json.loads((folder / MODULAR_INDEX).read_text())
    index["vae"][2] |= {"pretrained_model_name_or_path": REPO, "subfolder": None}
    (folder / MODULAR_INDEX).write_text(json.dumps(index))
    space.cluster.script("chmod", "-R", "a+rX", folder)
    with Hub(contents(folder / "vae"), ADDRESS) as hub:
        shutil.rmtree(folder / "vae")
        spec = {"model": {"uri": f"pvc://models/{until}"}, "offload": None, "rollout": {"preflight": True}}
        space.deploy("a", **spec, **stand_in(HF_ENDPOINT=hub.url))

        def pinned():
            return annotation(space.get(DEPLOYMENT, "a"), PINS)

        assert eventually(pinned, 240) == f"hf://{REPO}={hub.main}"
        if until == "ready":
            hub.publish({})  # A worker that followed the branch would now find no VAE.
            space.wait("a")
            (worker,) = space.workers("a").values()
            assert f"--pins={pinned()}" in worker["spec"]["containers"][0]["args"]


@pytest.mark.exhaustive
def test_a_new_default_image_rolls_one_resource_at_a_time_and_halts_on_a_failure(space):
    cluster, names = space.cluster, ("a", "b")
    cluster.run(
        "ctr", "-n", "k8s.io", "images", "tag", "--force", WORKER_IMAGE, "localhost/diffusion-worker:next"
    )
    for name in names:
        space.deploy(name)

    def tags():
        pods = [space.get(DEPLOYMENT, name)["spec"]["template"]["spec"] for name in names]
        return [pod["containers"][0]["image"].rpartition(":")[2] for pod in pods]

    for name in names:
        space.wait(name)
    try:
        cluster.helm("worker.image.tag=absent")
        eventually(lambda: sorted(tags()) == ["absent", "dev"])
        broken, spared = names if tags()[0] == "absent" else reversed(names)
        space.wait(broken, "Reconciling", "ImagePullFailed")
        space.wait(spared, "Ready", words="diffusion-worker:absent waits")
        assert sorted(tags()) == ["absent", "dev"]

        cluster.helm("worker.image.tag=next")
        eventually(lambda: tags() == ["next", "next"])
        assert space.get(DEPLOYMENT, broken)["status"].get("readyReplicas") == 1  # Before the other began.
        space.wait(spared)
        eventually(
            lambda: all(
                UPGRADING_LABEL not in found["metadata"]["labels"] for found in space.find(DEPLOYMENT)
            )
        )
    finally:
        space.close()
        cluster.helm()


def test_a_preflight_that_cannot_start_is_skipped_and_that_is_said(space):
    unpinned = {"model": {"uri": f"hf://{REPO}"}, "rollout": {"preflight": True, "startupTimeoutSeconds": 3}}
    space.deploy("a", replicas=0, podTemplate={"spec": {"nodeSelector": {"no": "node"}}}, **unpinned)
    space.wait("a", "Ready", words="PreflightSkipped: The Job did not start within 3 seconds")
    space.wait_for_event("a", "PreflightSkipped")
    eventually(lambda: not space.find(JOB, "a"))
