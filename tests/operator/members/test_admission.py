"""How a member's spec gets into its pool's live config."""

import pytest

from diffusion_api import names
from diffusion_kube.client import ApiError
from diffusion_kube.objects import CONFIG_MAP, POD
from diffusion_kube.resource import RESOURCE
from diffusion_operator.deployment.members import roster
from diffusion_operator.deployment.resources import pod
from tests.operator.fake_client import Write
from tests.operator.fake_cluster import COMMIT, HUB_MODEL
from tests.operator.members.steps import LORA, Pool, children_of


async def test_a_member_enters_the_live_config_only_after_its_preflight(cluster, pool):
    await pool.edit("a")
    assert (cluster.state(), pool.entries) == ("Reconciling PreflightRunning", {})
    assert (cluster.status()["mayServe"], "pool" in cluster.status()) == (True, False)
    await pool.finish_preflight("a")
    assert (list(pool.entries), pool.jobs, cluster.status()["pool"]) == (["a"], {}, "shared")


async def test_a_preflight_has_the_pools_image_volumes_and_secrets(cluster):
    secrets = {"tokenSecretRef": {"name": "hub"}, "credentialsSecretRef": {"name": "bucket"}}
    limits = {"resources": {"limits": {"memory": "1Gi"}}}
    pool = await Pool(cluster).serve(image="own:1", cacheClaimName="cache", **secrets, **limits)
    await pool.edit("a", model=HUB_MODEL)
    spec = pool.jobs["a"]["spec"]["template"]["spec"]
    worker = pod.worker_of(spec)
    claims = [each["persistentVolumeClaim"] for each in spec["volumes"] if "persistentVolumeClaim" in each]
    assert (worker["image"], [each["claimName"] for each in claims]) == ("own:1", ["cache", "models"])
    assert worker["envFrom"] == [{"secretRef": {"name": "bucket"}}]
    variables = {each["name"] for each in worker["env"]}
    assert "HF_TOKEN" in variables
    assert not variables & {names.POOL_CONFIG_VARIABLE, names.LIVE_CONFIG_VARIABLE}
    assert {"--memory-limit=1073741824", "--fetch"} <= set(worker["args"])
    config = pool.checked_config("a")
    assert (config["name"], config["spec"]["offload"]["mode"]) == ("a", "auto")


async def test_thirty_members_are_checked_four_at_a_time(cluster, pool):
    for index in range(30):
        pool.write(f"m{index:02}")
    await pool.reconcile()
    assert "waits for its turn" in cluster.message("m29")
    counts = []
    while pool.jobs:
        counts.append(len(pool.jobs))
        await pool.finish_preflight(min(pool.jobs))
    assert (counts, len(pool.entries)) == ([4] * 27 + [3, 2, 1], 30)


async def test_a_change_to_a_serving_member_does_not_wait_behind_new_ones(pool):
    await pool.add("z")
    for name in "abcde":
        await pool.edit(name)
    await pool.edit("z", model={"loras": [LORA]})
    assert sorted(pool.jobs) == list("abcdz")


async def test_broken_members_do_not_hold_the_others_up(cluster, pool):
    for name in "abcde":
        await pool.edit(name)
    for name in "abcd":
        await pool.finish_preflight(name, "ModelNotFound")
    await pool.finish_preflight("e")
    await pool.take_up()
    assert [cluster.state(name) for name in "ae"] == ["Stalled ModelNotFound", "Ready RolledOut"]
    assert (pool.state, pool.status["membersSummary"]) == ("Ready RolledOut", "1/5")
    assert cluster.status("a")["mayServe"] is False


async def test_a_failed_preflight_is_tried_again(cluster, pool):
    await pool.edit("a")
    await pool.finish_preflight("a", "ModelNotFound")
    cluster.now += await pool.reconcile()
    await pool.reconcile()
    assert cluster.state() == "Stalled ModelNotFound"
    await pool.reconcile()
    await pool.finish_preflight("a")
    assert list(pool.entries) == ["a"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"model": {"uri": "pvc://models/broken"}}, "ModelNotFound"),
        ({"model": {"uri": "pvc://elsewhere/flux"}}, "ClaimNotInPool"),
        ({"image": "own:1"}, "PoolOwnsField"),
        ({"serving": {"aliases": ["b"]}}, "ModelNameTaken"),
    ],
)
async def test_a_refused_change_leaves_the_last_good_entry_serving(cluster, pool, change, reason):
    await pool.add("a")
    await pool.add("b")
    before = pool.entries
    await pool.edit("a", **change)
    if pool.jobs:
        await pool.finish_preflight("a", reason)
    assert (cluster.state(), cluster.state("b")) == (f"Stalled {reason}", "Ready RolledOut")
    assert (pool.entries, cluster.status()["readyReplicas"], cluster.status()["mayServe"]) == (
        before,
        1,
        True,
    )


async def test_members_come_change_and_go_with_no_new_pod_template(cluster, pool):
    template = pool.template
    await pool.add("a", gateway={"expose": True})
    await pool.add("b", model=HUB_MODEL)
    await pool.add("a", model={"loras": [LORA]})
    assert children_of(cluster, "a") == []
    await pool.remove("b")
    assert (pool.template, list(pool.entries)) == (template, ["a"])
    assert pool.entries["a"].spec().model.loras[0].name == "ink"


async def test_a_live_change_keeps_the_commits_that_are_known(pool):
    first, second = ({"name": name, "uri": f"hf://loras/{name}"} for name in ("old", "new"))
    await pool.edit("a", model=HUB_MODEL | {"loras": [first]})
    await pool.finish_preflight("a", pins=["1" * 40])
    await pool.edit("a", model={"loras": [first, second]})
    assert pool.checked_config("a")["spec"]["model"]["uri"] == f"hf://owner/name@{COMMIT}"
    await pool.finish_preflight("a", revision="f" * 40, pins=["2" * 40])
    assert (pool.entries["a"].commit, pool.entries["a"].pins) == (COMMIT, ("2" * 40, "1" * 40))


async def test_a_members_links_are_pinned_and_a_live_change_keeps_them(pool):
    await pool.edit("a")
    await pool.finish_preflight("a", links={"hf://owner/vae": "1" * 40})
    await pool.edit("a", model={"loras": [{"name": "new", "uri": "hf://loras/new"}]})
    await pool.finish_preflight("a", pins=["2" * 40], links={"hf://owner/vae": "3" * 40})
    assert pool.entries["a"].pins == ("2" * 40, f"hf://owner/vae={'1' * 40}")


async def test_any_other_change_resolves_the_commit_again(pool):
    await pool.add("a", model=HUB_MODEL)
    await pool.edit("a", quantization="int8")
    await pool.finish_preflight("a", revision="f" * 40)
    assert pool.entries["a"].commit == "f" * 40


async def test_a_member_that_is_made_again_does_not_serve_its_predecessors_model(cluster, pool):
    await pool.add("a")
    cluster.client.remove(RESOURCE, "a")
    await pool.edit("a", model={"uri": "pvc://models/other"})
    assert pool.entries == {}


async def test_the_job_of_a_deleted_member_is_deleted(pool):
    await pool.edit("a")
    await pool.remove("a")
    assert pool.jobs == {}


async def test_a_pool_without_preflights_admits_at_once(cluster):
    pool = await Pool(cluster).serve(rollout={"preflight": False})
    await pool.edit("a")
    assert (list(pool.entries), pool.jobs) == (["a"], {})


async def test_a_member_that_would_overflow_the_config_map_is_stalled_alone(cluster):
    pool = await Pool(cluster).serve(rollout={"preflight": False})
    loras = [{"name": f"l{index}", "uri": f"pvc://models/{'x' * 900}/{index}"} for index in range(256)]
    for name in "abcde":
        pool.write(name, model={"uri": "pvc://models/flux", "loras": loras})
    await pool.edit("f")
    assert (list(pool.entries), cluster.state("e")) == (list("abcdf"), "Stalled PoolFull")
    assert len(str(pool.config_map["data"])) < 2**20
    await pool.remove("a")
    assert "e" in pool.entries


async def test_a_member_beyond_the_most_is_stalled_alone(cluster, pool, monkeypatch):
    monkeypatch.setattr(roster.names, "MAX_MEMBERS", 1)
    await pool.add("b")
    await pool.edit("a")
    assert (cluster.state("a"), cluster.state("b")) == ("Stalled PoolFull", "Ready RolledOut")


async def test_a_refused_config_map_is_reported_and_admits_nobody(cluster, pool):
    await pool.add("b")
    cluster.client.errors[Write("apply", "configmaps")] = ApiError(403, "a policy forbids it")
    await pool.admit("a")
    assert (cluster.state("a"), cluster.state("b")) == ("Stalled ChildRejected", "Ready RolledOut")
    cluster.client.errors.clear()
    await pool.reconcile()
    assert list(pool.entries) == ["a", "b"]


async def test_a_deleted_config_map_is_restored_with_no_preflight(cluster, pool):
    await pool.add("a", model=HUB_MODEL)
    before = pool.entries
    cluster.client.remove(CONFIG_MAP, pool.config_map["metadata"]["name"])
    await pool.reconcile()
    assert (pool.entries, pool.jobs) == (before, {})


@pytest.mark.parametrize(("old", "new"), [(COMMIT, "d" * 40), ("owner/name", "owner/other"), ('"a"', '"b"')])
async def test_an_edited_config_map_is_repaired_with_no_preflight(pool, old, new):
    await pool.add("a", model=HUB_MODEL)
    before = pool.entries
    edited = {file: text.replace(old, new) for file, text in pool.config_map["data"].items()}
    pool.client.edit(CONFIG_MAP, pool.config_map["metadata"]["name"], {"data": edited})
    assert pool.entries != before
    await pool.reconcile()
    assert (pool.entries, pool.jobs) == (before, {})


async def test_the_pods_that_lack_a_change_are_annotated(cluster, pool):
    await pool.admit("a")
    assert (
        f"{names.GROUP}/live-refresh"
        in cluster.client.stored(POD, "shared-pool-0")["metadata"]["annotations"]
    )


async def test_a_member_waits_until_the_pools_pods_mount_its_pvc(cluster, pool):
    await pool.add("b")
    await pool.edit("a", model={"uri": "pvc://more/flux"})
    assert cluster.state() == "Stalled ClaimNotInPool"
    await pool.apply(claimNames=["models", "more"])
    assert (cluster.state(), list(pool.jobs)) == ("Reconciling PoolNotReady", [None])
    await pool.finish_preflight(None)
    assert list(pool.jobs) == ["a"]
