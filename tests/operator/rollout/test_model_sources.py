"""What the URIs of LoRAs, components and configUri ask of the operator: pins, volumes and credentials."""

import hashlib

import pytest
from typer.testing import CliRunner

from diffusion_api import config, pins
from diffusion_api.report import MAX_ENTRIES, TERMINATION_BYTES, ComponentReport, Finding, Report
from diffusion_api.spec import Spec
from diffusion_api.validation import validate_spec
from diffusion_kube.objects import JOB, POD, annotation
from diffusion_operator.deployment.resources import metadata
from diffusion_worker.__main__ import app
from diffusion_worker.sources.hub import HubSource
from tests.operator.fake_cluster import COMMIT, OTHER_MODEL, report
from tests.operator.rollout.steps import crash, pass_preflight

UNPINNED = report(unpinned_links=True)
LORA = {"name": "a", "uri": "hf://loras/a"}
COMPOSED = {
    "uri": "hf://owner/file",
    "configUri": "hf://owner/configs@v1",
    "components": {"vae": {"uri": "hf://owner/vae"}, "unet": {"uri": f"hf://owner/unet@{COMMIT}"}},
    "loras": [LORA, LORA | {"name": "b"}, {"name": "c", "uri": "s3://bucket/c"}],
}
MANY = {"uri": "pvc://m/flux", "loras": [{"name": f"l{n}", "uri": f"hf://loras/l{n}"} for n in range(256)]}


def head_of(text):
    return hashlib.sha1(text.partition("@")[0].encode()).hexdigest()


def option(container, name):
    return next((a.partition("=")[2] for a in container["args"] if a.startswith(f"--{name}=")), None)


def job_container(cluster):
    (job,) = cluster.client.all(JOB)
    return job["spec"]["template"]["spec"]["containers"][0]


def served_uris(cluster):
    worker = cluster.worker_container()
    _, spec = config.decode(worker["env"][0]["value"])
    return pins.apply(spec.model, option(worker, "commit"), pins.decode(option(worker, "pins"))).uris


@pytest.fixture
def run_jobs(cluster, monkeypatch, tmp_path):
    """Answers each Job with the worker's own command, which only resolves. Returns the Jobs' arguments."""
    monkeypatch.setattr(HubSource, "current_revision", lambda source: head_of(source.text))
    monkeypatch.setattr("diffusion_worker.__main__._start_log", lambda *_: None)

    async def run():
        arguments, log = [], tmp_path / "log"
        while cluster.client.all(JOB):
            container = job_container(cluster)
            arguments.append(container["args"])
            variables = {each["name"]: each.get("value") for each in container["env"]}
            command = [*container["args"], "--resolve-only", f"--termination-log={log}"]
            assert CliRunner().invoke(app, command, env=variables).exit_code == 0
            assert log.stat().st_size <= TERMINATION_BYTES and len(arguments) < 9
            cluster.finish_preflight(Report.parse(log.read_bytes()))
            await cluster.reconcile()
            cluster.client.remove(POD, "preflight")
            await cluster.reconcile()
        return arguments

    return run


async def test_every_hub_uri_that_can_move_is_pinned(cluster, run_jobs):
    await cluster.apply(model=COMPOSED)
    await run_jobs()
    moving = ("hf://owner/file", "hf://owner/configs", "hf://owner/vae", "hf://loras/a")
    fixed = {"s3://bucket/c", f"hf://owner/unet@{COMMIT}"}
    assert set(served_uris(cluster)) == {f"{text}@{head_of(text)}" for text in moving} | fixed


async def test_256_loras_are_pinned_by_several_jobs_and_the_last_one_checks_them(cluster, run_jobs):
    await cluster.serve()
    await cluster.apply(model=MANY)
    assert ["--resolve-only" in arguments for arguments in await run_jobs()] == [True, True, True, False]
    assert served_uris(cluster)[1:] == [f"{lora['uri']}@{head_of(lora['uri'])}" for lora in MANY["loras"]]


def test_a_crowded_termination_message_keeps_the_commit_and_all_pins():
    finding = Finding(reason="NoSafetensors", message="m" * 300)
    crowded = report(
        "Planning",
        **dict.fromkeys(("backend", "platform", "pipeline"), "n" * 128),
        revision=COMMIT,
        pins=[head_of(str(n)) for n in range(pins.PER_REPORT)],
        links={f"hf://{n:a>200}/b": COMMIT for n in range(MAX_ENTRIES)},
        components=[ComponentReport(name="c", backing="checkpoint_mmap")] * MAX_ENTRIES,
        fallback_reasons=[finding] * MAX_ENTRIES,
    )
    message = crowded.termination_message()
    carried = Report.parse(message)
    assert len(message) <= TERMINATION_BYTES
    assert (carried.revision, carried.pins) == (COMMIT, crowded.pins)


async def test_the_largest_spec_with_256_pins_fits_in_the_annotations_during_a_rollout(cluster, run_jobs):
    for owner in ("old", "new"):
        loras = [
            {
                "name": f"l{n}",
                "uri": f"hf://{owner}/{n:a>90}@{'b' * 100}",
                "weightName": f"{n:c>220}.safetensors",
            }
            for n in range(256)
        ]
        await cluster.apply(model={"uri": "pvc://m/flux", "loras": loras})
        await run_jobs()
        if owner == "old":
            await cluster.roll_out()
    assert len(cluster.worker_container()["env"][0]["value"]) > 120_000
    annotations = cluster.deployment()["metadata"]["annotations"]
    assert len(pins.decode(annotations[metadata.PINS])) == 256 and metadata.ROLLOUT in annotations
    assert len("".join([*annotations, *annotations.values()]).encode()) <= 256 * 1024  # Kubernetes' limit.


async def test_an_upgrade_of_the_operator_leaves_unpinned_loras_alone(cluster):
    await cluster.serve(model={"uri": "pvc://m/flux", "loras": [LORA]})  # The preflight reports no pins.
    cluster.start_operator("image:1")
    await cluster.reconcile()
    assert (option(cluster.worker_container(), "pins"), cluster.client.sent) == (None, [])


async def test_a_restart_checks_the_pins_and_keeps_them(cluster, run_jobs):
    await cluster.apply(model=COMPOSED)
    await run_jobs()
    await cluster.roll_out()
    before = option(cluster.worker_container(), "pins")
    await cluster.apply(
        podTemplate={"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "now"}}}
    )
    assert option(job_container(cluster), "pins") == before
    await run_jobs()
    assert option(cluster.worker_container(), "pins") == before and "now" in str(cluster.deployment())


async def test_the_repositories_that_an_index_names_are_pinned_until_the_config_changes(cluster):
    async def pins_after(commit):
        await pass_preflight(cluster, report(links={"hf://owner/vae@v1": commit, "hf://a/b": "$(HF_TOKEN)"}))
        cluster.run_worker(says=report(live_digest="any"))
        await cluster.reconcile()
        return option(cluster.worker_container(), "pins")

    pinned = f"hf://owner/vae@v1={'1' * 40}"
    await cluster.apply(model={"uri": "pvc://m/h3", "workflows": ["t2va"]})
    assert "--resolve-only" not in job_container(cluster)["args"]
    assert await pins_after("1" * 40) == pinned
    await cluster.apply(
        podTemplate={"metadata": {"annotations": {"kubectl.kubernetes.io/restartedAt": "now"}}}
    )
    assert option(job_container(cluster), "pins") == pinned
    assert await pins_after("2" * 40) == pinned
    template = cluster.deployment()["spec"]["template"]
    await cluster.apply(serving={"defaults": {"steps": 3}})
    assert option(job_container(cluster), "pins") == pinned
    assert (await pins_after("2" * 40), cluster.deployment()["spec"]["template"]) == (pinned, template)
    await cluster.apply(quantization="int8")
    assert await pins_after("2" * 40) == f"hf://owner/vae@v1={'2' * 40}"


@pytest.fixture
async def unpinned(cluster):
    """A new resource that needed no preflight. Its worker has found that the index names a repository."""
    await cluster.apply(model={"uri": "pvc://m/h3", "cacheClaimName": "cache"})
    assert not cluster.client.all(JOB)
    cluster.run_worker(says=UNPINNED)
    await cluster.reconcile()
    return cluster


async def test_the_links_that_a_worker_finds_are_pinned_by_a_preflight(unpinned):
    assert unpinned.state() == "Reconciling PreflightRunning"
    await pass_preflight(unpinned, report(links={"hf://owner/vae": COMMIT}))
    await unpinned.reconcile()  # The old worker still runs.
    assert option(unpinned.worker_container(), "pins") == f"hf://owner/vae={COMMIT}"
    await unpinned.roll_out()
    assert not unpinned.client.all(JOB)


async def test_a_worker_that_has_ended_still_gets_its_links_pinned(cluster):
    await cluster.apply()
    message = report("Fetching", "CacheNotWritable", unpinned_links=True).to_json().decode()
    cluster.run_worker(ready=False, state={"terminated": {"exitCode": 1, "message": message}})
    cluster.reports.clear()
    await cluster.reconcile()
    assert "--resolve-only" not in job_container(cluster)["args"]


async def test_links_that_a_preflight_does_not_pin_are_told_and_no_other_job_runs(unpinned):
    await pass_preflight(unpinned, report())
    await unpinned.reconcile()
    assert "the index names itself" in unpinned.message() and not unpinned.client.all(JOB)


async def test_a_rollback_of_the_pinned_workers_starts_no_other_job(unpinned):
    await pass_preflight(unpinned, report(links={"hf://owner/vae": COMMIT}))
    crash(unpinned, 3, "ModelNotFound")
    await unpinned.reconcile()
    unpinned.run_worker(says=UNPINNED)
    await unpinned.reconcile()
    assert (unpinned.state(), unpinned.client.all(JOB)) == ("Stalled RolledBack", [])


async def test_links_stay_unpinned_if_the_preflight_is_off(cluster):
    await cluster.apply(rollout={"preflight": False})
    cluster.run_worker(says=UNPINNED)
    await cluster.reconcile()
    assert (cluster.state(), cluster.client.all(JOB)) == ("Ready RolledOut", [])


async def test_a_model_on_a_pvc_gets_its_cache_claim_once_its_index_names_a_repository(cluster):
    await cluster.apply(model={"uri": "pvc://m/h3", "cacheClaimName": "cache"}, resources={"auto": True})
    cluster.finish_preflight(report(links={"hf://owner/vae": COMMIT}))
    await cluster.reconcile()
    assert "/mnt/cache" in {mount["mountPath"] for mount in cluster.worker_container()["volumeMounts"]}


async def test_going_back_keeps_the_pins_that_served(cluster, run_jobs):
    await cluster.apply(model=MANY)
    await run_jobs()
    await cluster.roll_out()
    good = cluster.deployment()["spec"]["template"]
    await cluster.apply(model=OTHER_MODEL | {"loras": None}, rollout={"preflight": False})
    assert annotation(cluster.deployment(), metadata.ROLLOUT)
    await cluster.apply(model=MANY, rollout=None)
    assert (cluster.deployment()["spec"]["template"], cluster.client.all(JOB)) == (good, [])


@pytest.mark.parametrize("reported", ["", "main --host=x"])
async def test_a_uri_without_a_commit_is_not_pinned_and_the_status_says_so(cluster, reported):
    await cluster.apply(model={"uri": "pvc://m/flux", "loras": [LORA]})
    cluster.finish_preflight(report(pins=[reported]))
    await cluster.reconcile()
    await cluster.roll_out()
    assert option(cluster.worker_container(), "pins") is None
    assert "such as hf://loras/a. Each worker resolves them itself." in cluster.message()


async def test_a_spec_too_large_for_one_variable_stalls_with_the_cause(cluster):
    loras = [{"name": f"l{n}", "uri": f"s3://bucket/{n:a>600}"} for n in range(256)]
    await cluster.apply(model={"uri": "pvc://m/flux", "loras": loras})
    assert (cluster.state(), cluster.deployment()) == ("Stalled InvalidField", None)
    assert "Shorten the URIs" in cluster.message()


async def test_every_pvc_is_mounted_and_any_download_gets_the_cache(cluster):
    components = {"vae": {"uri": "pvc://c/vae"}, "unet": {"uri": "s3://bucket/unet"}}
    await cluster.apply(
        model={"uri": "pvc://a/x.safetensors", "configUri": "pvc://b", "components": components}
    )
    mounted = {mount["mountPath"] for mount in cluster.worker_container()["volumeMounts"]}
    assert mounted > {"/tmp", "/mnt/cache", "/mnt/claims/a", "/mnt/claims/b", "/mnt/claims/c"}


async def test_workers_and_the_preflight_get_the_credentials_beside_other_variables(cluster):
    theirs = {"configMapRef": {"name": "proxy"}}
    await cluster.serve(podTemplate={"spec": {"containers": [{"name": "worker", "envFrom": [theirs]}]}})
    await cluster.apply(model={"uri": "s3://bucket/flux", "credentialsSecretRef": {"name": "s3"}})
    assert job_container(cluster)["envFrom"] == [theirs, {"secretRef": {"name": "s3"}}]
    cluster.finish_preflight(report(revision="0123456789abcdef0123"))
    await cluster.reconcile()
    assert cluster.worker_container()["envFrom"] == [theirs, {"secretRef": {"name": "s3"}}]
    assert cluster.pinned_commit() is None


@pytest.mark.parametrize(
    ("fields", "unused"),
    [
        ({"credentialsSecretRef": {"name": "a"}}, ["credentialsSecretRef"]),
        ({"credentialsSecretRef": {"name": "a"}, "configUri": "s3://b/c", "cacheClaimName": "c"}, []),
        ({"cacheMaxSize": "1Gi", "configUri": "hf://a/b"}, ["cacheMaxSize"]),
        ({"variant": "fp16", "configUri": "hf://a/b"}, ["variant"]),
        ({"scheduler": {}}, ["scheduler"]),
        ({"components": {"vae": {"uri": "s3://b/a.gguf", "weightName": "b.gguf"}}}, ["weightName"]),
    ],
)
def test_a_field_that_nothing_reads_gets_a_warning(fields, unused):
    result = validate_spec({"model": {"uri": "pvc://a/b"} | fields}, Spec)
    assert (result.errors, [warning.path[-1] for warning in result.warnings]) == ((), unused)
