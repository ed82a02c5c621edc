"""The main job, by the demo's own script: from `helm install` to a streamed picture."""

import httpx

from diffusion_operator.objects import POD
from tests.cluster.harness import Space
from tests.support import TOY, levels_apart, pixels_of
from tests.worker.harness import load_plain, plain


def test_the_demo_streams_the_picture_that_plain_diffusers_draws(cluster, tmp_path):
    printed = cluster.script("dev/demo", tmp_path / "demo.png").stdout
    demo = Space(cluster, "demo")
    try:
        arguments = {"prompt": "a red circle", "width": 64, "height": 64, "num_inference_steps": 16}
        expected = plain(load_plain(TOY), arguments, seed=1)[0]
        assert levels_apart(pixels_of((tmp_path / "demo.png").read_bytes()), expected) <= 1
        assert "is invalid: spec.cache.backend" in printed
        assert "AllGatherCacheConflict: " in printed
        rows = [line.split()[:-1] for line in printed.splitlines()]
        assert ["NAME", "READY", "WORKERS", "STRATEGY", "FALLBACK", "REASON"] in rows
        assert ["shapes", "True", "1", "distributed_layer_wise", "RolledOut"] in rows
        assert ["shapes-bf16", "True", "1", "layer_wise", "DtypeMismatch", "RolledOut"] in rows

        clean = demo.wait("shapes", fallbackReasons=[], url="http://shapes.demo.svc")
        assert [(w["backend"], w["platform"]) for w in clean["workers"]] == [
            ("distributed_layer_wise", "emulated")
        ]
        (fallback,) = demo.wait("shapes-bf16", "Fallback", "DtypeMismatch")["fallbackReasons"]
        assert (fallback["component"], fallback["pods"]) == ("transformer", 1)
        assert "float32 in the checkpoint and runs in bfloat16" in fallback["message"]
        assert "model.dtype" in fallback["hint"]
        assert demo.events("shapes-bf16").count("DtypeMismatch") == 1

        report = httpx.get(f"{demo.url('shapes')}/status", trust_env=False).json()
        dit = next(entry for entry in report["components"] if entry["name"] == "transformer")
        assert (dit["backing"], dit["blocks"], dit["residentBlocks"]) == ("checkpoint_mmap", 8, 2)
        assert dit["deviceBytes"] <= report["ringBytes"] + dit["residentBytes"] + dit["nonBlockBytes"]
        assert dit["deviceBytes"] < dit["weightBytes"]
        assert dit["streamedBytes"] >= 16 * (dit["weightBytes"] - dit["residentBytes"] - dit["nonBlockBytes"])

        (operator,) = cluster.operators()
        metrics = httpx.get(f"http://{operator['status']['podIP']}:8080/metrics", trust_env=False).text
        labels = 'component="transformer",name="shapes-bf16",namespace="demo",reason="DtypeMismatch"'
        assert f"diffusion_operator_fallback_pods{{{labels}}} 1.0" in metrics
        assert all("serviceaccount" not in str(pod["spec"]["volumes"]).lower() for pod in demo.find(POD))
    finally:
        demo.close()
