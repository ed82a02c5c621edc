"""Specs with known verdicts, checked both in Python and on an API server.

data/offload-policy.jsonl holds the verdicts of vLLM-Omni 0.30's resolver. FURTHER_CASES cover our own rules.
"""

import json
from pathlib import Path

from diffusion_api import names

MODEL = {"model": {"uri": "hf://owner/name"}}
CASES = [json.loads(line) for line in (Path(__file__).parent / "data/offload-policy.jsonl").open()]
AUTO = {"mode": "auto"}
LAYER = {"mode": "layer", "components": ["dit"]}
GATHER = LAYER | {"layerOptions": {"dit": {"weightTransfer": "allgather"}}}


def resource(name, spec):
    return {"apiVersion": names.API_VERSION, "kind": names.KIND, "metadata": {"name": name}, "spec": spec}


def _case(reason, **spec):
    return {"spec": spec, "valid": reason is None, "reason": reason}


def _with_loras(**uris):
    return {"uri": "hf://a/b", "loras": [{"name": name, "uri": uri} for name, uri in uris.items()]}


def _with_vae(**fields):
    return {"uri": "hf://a/b", "components": {"vae": fields}}


_HSDP, _TWO, _SPLIT = {"useHsdp": True}, {"dataParallelSize": 2}, {"tensorParallelSize": 2}
_TOKENS = {"contextParallelSize": 2}
_DLO = {"enableDistributedLayerwiseOffload": True}
GOOD_URIS = [
    "hf://gpt2",
    "hf://black-forest-labs/FLUX.1-dev@refs/pr/3",
    "pvc://models",
    "pvc://my.models/a b/modèle/..x/$(HOME)/%2e%2e",
    "file:///models/flux/",
    "s3://bucket",
    "s3://my.bucket/a b/x (v2).safetensors",
    "gs://my_bucket/flux/",
    "az://container/flux",
]
BAD_URIS = [
    "",
    "owner/name",
    "ftp://bucket/key",
    "s3://",
    "s3://Bucket/key",
    "s3://key:secret@bucket/key",
    "s3://bucket/a/../b",
    "hf://a/b/c",
    "hf://a/b@",
    "hf://a/b@x/../y",
    "hf://a/b\n",
    "pvc://",
    "pvc:///path",
    "pvc://Models/x",
    "pvc://../x",
    "pvc://models/..",
    "pvc://models/a/../../etc",
    "pvc://models/a\x00b",
    f"pvc://{'a' * 254}/x",
    "file://relative",
    "file:///a/../b",
]
FURTHER_CASES = [
    _case(None, offload=AUTO, resources={"auto": False}),
    _case(None, offload=AUTO | {"components": ["dit"], "pinMemory": False}, parallel=_HSDP | _TWO),
    _case(
        None, offload=AUTO, fallbackPolicy="Fail", quantization="int8", serving={"maxConcurrentRequests": 2}
    ),
    _case(None, offload=AUTO, accelerator={"type": "emulated", "deviceMemory": "8Mi", "memoryBudget": "6Mi"}),
    _case("InvalidField", accelerator={"deviceMemory": "8Gi"}),
    _case("InvalidField", offload={"mode": "layer"}),
    _case(None, offload=AUTO | {"compression": "lossless"}),
    _case(None, offload=AUTO | {"compression": "none", "pinMemory": False}),
    _case(None, offload=AUTO | {"compression": "lossless", "pinMemory": False}, hostStore={"claimName": "s"}),
    _case(
        None,
        offload=AUTO | {"compression": "lossless", "pinMemory": True},
        legacyOffload={"pinCpuMemory": False},
    ),
    _case("InvalidField", offload=AUTO | {"compression": "lossless", "pinMemory": False}),
    _case("InvalidField", offload=AUTO | {"compression": "lossless"}, legacyOffload={"pinCpuMemory": False}),
    _case("InvalidField", offload=AUTO | {"compression": "zstd"}),
    _case("LayerOptionsNeedLayerMode", offload=AUTO | {"layerOptions": {"dit": {"residentLayers": 2}}}),
    _case("LegacyStrategyConflict", offload=AUTO, legacyOffload={"enableLayerwiseOffload": True}),
    _case(
        "ConcurrencyNeedsStreaming",
        offload=AUTO | {"components": ["text_encoder"]},
        serving={"maxConcurrentRequests": 2},
    ),
    _case("AllGatherHsdpConflict", offload=GATHER, parallel=_HSDP),
    _case("AllGatherHsdpConflict", legacyOffload=_DLO, parallel=_HSDP | _TWO),
    _case(None, legacyOffload=_DLO | {"dloUseAllgather": False}, parallel=_HSDP | _TWO),
    _case("HsdpCacheConflict", parallel=_HSDP | _TWO, cache={"backend": "mag_cache"}),
    _case(None, parallel=_HSDP, cache={"backend": "mag_cache"}),
    _case("FallbackCertain", offload=LAYER, fallbackPolicy="Fail", quantization="int8"),
    _case("FallbackCertain", offload=LAYER, fallbackPolicy="Fail", parallel={"tensorParallelSize": 2}),
    _case("FallbackCertain", offload=LAYER, fallbackPolicy="Fail", parallel=_HSDP),
    _case(
        "FallbackCertain",
        legacyOffload={"enableCpuOffload": True},
        fallbackPolicy="Fail",
        accelerator={"type": "cpu"},
    ),
    _case(None, fallbackPolicy="Fail", quantization="int8"),
    _case(None, offload=LAYER, quantization="int8"),
    _case(None, parallel=_SPLIT | _TWO, offload=GATHER),
    _case(None, parallel=_SPLIT | _TWO | _HSDP),
    _case(None, parallel=_TOKENS | _SPLIT | _TWO, offload=GATHER),
    _case(None, parallel=_TOKENS, offload=GATHER, cache={"backend": "first_block"}, compile=True),
    _case(None, parallel=_TOKENS, quantization="int8", model=_with_loras(a="hf://a/b")),
    _case(None, parallel=_TOKENS | _HSDP, cache={"backend": "mag_cache"}),
    _case(None, parallel=_TOKENS, offload=AUTO | {"layerOptions": {"dit": {"weightTransfer": "allgather"}}}),
    _case(
        "LayerOptionsNeedLayerMode",
        offload=AUTO | {"layerOptions": {"dit": {"weightTransfer": "allgather"}, "text_encoder": {}}},
    ),
    _case("ContextParallelConflict", parallel=_TOKENS, cache={"backend": "cache_dit"}),
    _case("AllGatherCacheConflict", parallel=_TOKENS | _TWO, offload=GATHER, cache={"backend": "mag_cache"}),
    _case("HsdpConflict", parallel=_TOKENS | _HSDP, quantization="int8"),
    _case("InvalidField", parallel={"contextParallelSize": 0}),
    _case(None, parallel=_SPLIT | _TWO, offload=LAYER),
    _case(None, parallel=_SPLIT, offload=GATHER),
    _case("TensorParallelConflict", parallel=_SPLIT, compile=True, cache={"backend": "cache_dit"}),
    _case(None, parallel=_SPLIT, compile=True, cache={"backend": "mag_cache"}),
    *(
        _case(reason, serving={"maxConcurrentRequests": 4}, **fields)
        for reason, fields in (
            (
                None,
                {"offload": LAYER, "parallel": _TWO, "cache": {"backend": "first_block"}, "compile": True},
            ),
            (None, {"offload": GATHER}),
            (None, {"legacyOffload": {"enableLayerwiseOffload": True}}),
            ("ConcurrencyNeedsStreaming", {}),
            ("ConcurrencyNeedsStreaming", {"offload": LAYER | {"mode": "module"}}),
            ("ConcurrencyNeedsStreaming", {"offload": LAYER | {"components": ["text_encoder"]}}),
            ("ConcurrencyNeedsStreaming", {"legacyOffload": {"enableCpuOffload": True}}),
            ("ConcurrencyCollectiveConflict", {"offload": GATHER, "parallel": _TWO}),
            ("ConcurrencyCollectiveConflict", {"legacyOffload": _DLO, "parallel": _TWO}),
            ("ConcurrencyCollectiveConflict", {"offload": LAYER, "parallel": _HSDP | _TWO}),
            ("ConcurrencyCollectiveConflict", {"offload": LAYER, "parallel": _SPLIT}),
            ("ConcurrencyCollectiveConflict", {"offload": LAYER, "parallel": _TOKENS}),
        )
    ),
    _case("HsdpConflict", parallel=_HSDP | _TWO, quantization="fp8"),
    _case(None, quantization="fp8-dynamic", offload=LAYER),
    _case("Fp8Conflict", quantization="fp8-dynamic", accelerator={"type": "rocm"}),
    _case("Fp8Conflict", quantization="fp8-dynamic", model={"uri": "hf://a/b", "dtype": "float16"}),
    _case(
        None,
        quantization="fp8-dynamic",
        model={
            "uri": "hf://a/b",
            "dtype": "float16",
            "components": {"transformer": {"uri": "hf://a/c", "dtype": "bfloat16"}},
        },
    ),
    _case("HsdpConflict", parallel=_HSDP | _TWO, offload=LAYER | {"mode": "module"}),
    _case("HsdpConflict", parallel=_HSDP | _TWO, legacyOffload={"enableCpuOffload": True}),
    _case(None, parallel=_HSDP | _TWO, offload={"mode": "module", "components": ["text_encoder"]}),
    _case("TensorParallelConflict", parallel={"tensorParallelSize": 2}, model=_with_loras(a="hf://a/b")),
    _case("InvalidField", accelerator={"type": "cpu", "memoryBudget": "1Gi"}),
    _case(
        None, accelerator={"memoryBudget": "16Gi"}, hostStore={"claimName": "a"}, offload=LAYER, compile=True
    ),
    _case(None, cache={"backend": "mag_cache", "options": {"magRatios": [1, 0.98], "threshold": 0}}),
    _case("LayerOptionsNeedLayerMode", offload=LAYER | {"mode": "module", "layerOptions": {"dit": {}}}),
    _case("InvalidField", offload=LAYER | {"components": []}),
    _case(None, serving={"warmup": {"params": {"layers": [1, 2], "template": {"start": 0}, "prompt": "{}"}}}),
    _case("InvalidField", serving={"warmup": {"params": {f"p{n}": n for n in range(65)}}}),
    *(
        _case(reason, serving={"jobStore": {"uri": uri}})
        for reason, uris in (
            (None, ["pvc://jobs", "pvc://my.jobs/a b/..x", "s3://bucket", "s3://bucket/a/"]),
            ("InvalidField", [*BAD_URIS, "hf://a/b", "file:///jobs", "gs://bucket/a"]),
        )
        for uri in uris
    ),
    *(
        _case(
            reason,
            model={"uri": "s3://a/b", "credentialsSecretRef": {"name": "a"}},
            serving={"jobStore": {"uri": "s3://c", "credentialsSecretRef": {"name": name}}},
        )
        for reason, name in ((None, "a"), ("InvalidField", "b"))
    ),
    _case("InvalidField", rollout={"maxUnavailable": 0}),
    _case(None, rollout={"maxUnavailable": 0, "maxSurge": 1}),
    *(_case("InvalidField", resources={"limits": {"memory": size}}) for size in ("512m", 512, "1023Ki")),
    *(_case(None, resources={"limits": {"memory": size}}) for size in (0, "1Mi", "1288490188800m")),
    *(
        _case(reason, resources={"requests": {name: request}, "limits": {name: "1Gi"}})
        for name in ("cpu", "memory", "ephemeral-storage")
        for reason, request in (("InvalidField", "1.1G"), (None, 2**30), (None, "512m"))
    ),
    _case(None, resources={"requests": {"memory": "1Gi"}, "limits": {"memory": "512m"}}, podTemplate={}),
    _case("ScaleToZeroNeedsGateway", autoscaling={"minReplicas": 0}),
    _case("ScaleToZeroNeedsGateway", autoscaling={"minReplicas": 0}, gateway={"expose": False}),
    _case(None, autoscaling={"minReplicas": 0}, gateway={"expose": True}),
    _case(None, autoscaling={"minReplicas": 3}),
    _case("InvalidField", autoscaling={"minReplicas": 3, "maxReplicas": 2}),
    _case("InvalidField", accelerator={"linkRate": "1G"}),
    _case(None, accelerator={"type": "emulated", "linkRate": "1G"}),
    _case(None, offload=LAYER | {"pinMemory": None}, cache=None, replicas=2.0),
    _case("InvalidField", model={"uri": "hf://a/b", "components": {"a/b": {}}}),
    _case(None, model=_with_loras(a="hf://a/b", b="pvc://c/d.safetensors")),
    _case("InvalidField", model=_with_loras(a="a/b")),
    _case(None, model={"uri": "hf://a/b", "loraFolder": "pvc://c/d"}),
    _case("InvalidField", model={"uri": "hf://a/b", "loraFolder": "c/d"}),
    _case("InvalidField", model={"uri": "hf://a/b", "loraFolder": "pvc://c/../d"}),
    _case(
        "TensorParallelConflict",
        parallel={"tensorParallelSize": 2},
        model={"uri": "hf://a/b", "loraFolder": "hf://a/c"},
    ),
    _case("InvalidField", model=_with_loras(a="pvc://c/../d")),
    _case("InvalidField", model={"uri": "hf://a/b", "loras": [{"name": "a", "uri": "hf://a/b"}] * 2}),
    _case("InvalidField", model={"uri": "hf://a/b", "weightName": "a.safetensors"}),
    _case(None, model={"uri": "hf://a/b", "weightName": "a/b c.safetensors", "configUri": "hf://a/c"}),
    _case("InvalidField", model=_with_vae(weightName="a.safetensors")),
    _case(None, model=_with_vae(uri="hf://a/b", weightName="a.safetensors")),
    _case(None, model=_with_vae(dtype="float32")),
    _case(None, model=_with_loras(**{f"{n:a>63}": f"s3://bucket/{n:a>400}" for n in range(256)})),
    *(
        _case(reason, model=model)
        for reason, uris in ((None, GOOD_URIS), ("InvalidField", BAD_URIS))
        for uri in uris
        for model in (_with_vae(uri=uri), {"uri": "hf://a/b", "configUri": uri})
    ),
    *(_case(None, model={"uri": uri}) for uri in GOOD_URIS),
    *(_case("InvalidField", model={"uri": uri}) for uri in BAD_URIS),
]
