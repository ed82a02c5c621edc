"""`diffusionctl convert` on whole commands. REAL has the flags of vLLM-Omni's guides and recipes."""

import shlex

import pytest

from diffusion_cli.vllm_omni import flags
from tests.cli.converting import DLO, convert
from tests.specs import GATHER, LAYER

WAN = "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
CACHE_DIT = {"threshold": 0.24, "computeBlocks": 1, "warmupSteps": 4, "maxSkipSteps": 3}

# Each has the spec's fields beside model.uri, and the flags that a warning must name.
REAL = {
    "plain": ("vllm serve Qwen/Qwen-Image --omni --port 8091", {}, []),
    "tiling": (
        "vllm serve Qwen/Qwen-Image --omni --port 8091 --vae-use-slicing --vae-use-tiling",
        {"model": {"vaeTiling": True}},
        [],
    ),
    "batching": (
        "vllm serve Qwen/Qwen-Image --omni --step-execution --max-num-seqs 8",
        {},
        ["--max-num-seqs"],
    ),
    "hsdp alone": (
        f"vllm serve {WAN} --omni --port 8091 --use-hsdp --hsdp-shard-size 4",
        {"parallel": {"useHsdp": True, "dataParallelSize": 4}},
        [],
    ),
    "hsdp over a split request": (
        f"CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 vllm serve --omni {WAN} --use-hsdp --usp 4 --cfg 2 "
        "--vae-patch-parallel-size 8 --vae-use-tiling",
        {
            "parallel": {"useHsdp": True, "dataParallelSize": 2, "contextParallelSize": 4},
            "model": {"vaeTiling": True},
        },
        ["--cfg-parallel-size 2", "--vae-patch-parallel-size"],
    ),
    "a split request": (
        f"vllm serve {WAN} --omni --usp 4 --log-stats",
        {"parallel": {"contextParallelSize": 4}},
        [],
    ),
    "allgather over a split request": (
        f"""vllm serve {WAN} --omni --usp 4 --diffusion-offload-config '{{"mode":"layer","components":["dit"],
        "layer_options":{{"dit":{{"weight_transfer":"allgather"}}}}}}'""",
        {"offload": GATHER, "parallel": {"contextParallelSize": 4}},
        [],
    ),
    "host weight runtime": (
        "vllm serve /models/h3 --omni --host 0.0.0.0 --port 8000 --trust-remote-code --task-type fl2va "
        "--num-gpus 2 --tensor-parallel-size 2 --usp 1 --ring 1 --text-encoder-tp-size 2 "
        f"{DLO} --dlo-no-use-allgather --dlo-resident-layers 20 --host-weight-runtime-mode preferred "
        "--host-weight-runtime-root /var/cache/hwr --enforce-eager --diffusion-attention-backend CUDNN_ATTN",
        {
            "offload": LAYER | {"layerOptions": {"dit": {"residentLayers": 20}}},
            "hostStore": {"claimName": "h3-host-store", "policy": "Preferred"},
            "parallel": {"tensorParallelSize": 2},
            "attentionBackend": "_native_cudnn",
            "compile": False,
        },
        ["--trust-remote-code", "--task-type", "--text-encoder-tp-size"],
    ),
    "cache_dit": (
        "vllm serve Qwen/Qwen-Image --omni --cache-backend cache_dit "
        """--cache-config '{"Fn_compute_blocks": 1, "residual_diff_threshold": 0.12}'""",
        {"cache": {"backend": "cache_dit", "options": CACHE_DIT | {"threshold": 0.12}}},
        [],
    ),
    "tea_cache": (
        """vllm serve a/b --omni --cache-backend tea_cache --cache-config '{"rel_l1_thresh": 0.2}'""",
        {},
        ["--cache-backend tea_cache", "rel_l1_thresh in --cache-config"],
    ),
    "fp8": ("vllm serve a/b --omni --quantization fp8", {"quantization": "fp8"}, ["--quantization fp8"]),
    "gguf": (
        """vllm serve a/b --quantization-config '{"method":"gguf","gguf_model":"c/d-GGUF/Q8_0.gguf"}'""",
        {"model": {"components": {"transformer": {"uri": "hf://c/d-GGUF", "weightName": "Q8_0.gguf"}}}},
        [],
    ),
    "shift": (
        f"vllm serve {WAN} --omni --port 8091 --boundary-ratio 0.875 --flow-shift 5.0",
        {"model": {"scheduler": {"config": {"flow_shift": 5.0}}}},
        ["--boundary-ratio"],
    ),
    "distilled loras": (
        f"vllm serve {WAN} --omni --lora-backend distill --lora-path /m/high.safetensors /m/low.safetensors",
        {
            "model": {
                "loras": [
                    {"name": name, "uri": f"file:///m/{name}.safetensors", "default": True, "component": dit}
                    for name, dit in (("high", "transformer"), ("low", "transformer_2"))
                ]
            }
        },
        [],
    ),
}
MORE = {
    "spellings": (
        "python -m vllm_omni.entrypoints.cli.main serve a/b -tp 2 --num_gpus=8 --ulysses-degree 2 -q int8",
        {
            "parallel": {"dataParallelSize": 2, "tensorParallelSize": 2, "contextParallelSize": 2},
            "quantization": "int8",
        },
        ["--quantization int8"],
    ),
    "hsdp copies": (
        "a/b --use-hsdp --hsdp-shard-size -1 --hsdp-replicate-size 2 --num-gpus 8",
        {"parallel": {"useHsdp": True, "dataParallelSize": 4}, "replicas": 2},
        [],
    ),
    "hsdp on one gpu": (
        "a/b --use-hsdp",
        {"parallel": {"useHsdp": True, "dataParallelSize": 1}},
        ["--use-hsdp"],
    ),
    "allgather that a cache keeps on one gpu": (
        f"a/b {DLO} --cfg 2 --cache-backend first_block",
        {"offload": GATHER, "cache": {"backend": "first_block"}},
        ["--cfg-parallel-size 2"],
    ),
    "allgather over guidance passes": (
        f"a/b {DLO} --cfg 2",
        {"offload": GATHER, "parallel": {"dataParallelSize": 2}},
        ["--cfg-parallel-size 2"],
    ),
    "ulysses and ring": (
        "a/b --usp 2 --ring-degree 3 --sequence-parallel-size 6 --ulysses-mode advanced_uaa",
        {"parallel": {"contextParallelSize": 6}},
        [],
    ),
    "a sequence-parallel size": (
        "a/b --sequence-parallel-size 2",
        {"parallel": {"contextParallelSize": 2}},
        [],
    ),
    "hsdp over split tokens": (
        "a/b --use-hsdp --usp 4",
        {"parallel": {"useHsdp": True, "contextParallelSize": 4}},
        [],
    ),
    "hsdp copies within a split request": (
        "a/b --use-hsdp --usp 4 --hsdp-replicate-size 2",
        {"parallel": {"useHsdp": True, "contextParallelSize": 4}},
        ["--hsdp-shard-size"],
    ),
    "split tokens that cache_dit rules out": (
        "a/b --usp 2 --cache-backend cache_dit",
        {"cache": {"backend": "cache_dit", "options": CACHE_DIT}},
        ["--usp 2"],
    ),
    "cache keys": (
        "DIFFUSION_CACHE_BACKEND=cache_dit vllm serve a/b --cache-config.max_warmup_steps 0 --cache-config "
        """'{"max_continuous_cached_steps": -1, "Bn_compute_blocks": 0, "enable_taylorseer": true}'""",
        {
            "cache": {
                "backend": "cache_dit",
                "options": {"threshold": 0.24, "computeBlocks": 1, "warmupSteps": 2},
            }
        },
        ["max_warmup_steps", "enable_taylorseer"],
    ),
    "mag_cache": (
        """a/b --cache-backend mag_cache --cache-config '{"mag_threshold": 0.1, "mag_ratios": [1, 0.9]}'""",
        {
            "cache": {
                "backend": "mag_cache",
                "options": {
                    "threshold": 0.1,
                    "maxSkipSteps": 5,
                    "retentionRatio": 0.1,
                    "magRatios": [1, 0.9],
                },
            }
        },
        [],
    ),
    "loading": (
        """a/b --dtype half --revision v2 --model-class-name FluxPipeline --lora-path c/Ink --lora-scale 0.5
        --diffusers-load-kwargs '{"variant": "fp16", "device_map": "cuda"}'""",
        {
            "model": {
                "uri": "hf://a/b@v2",
                "dtype": "float16",
                "variant": "fp16",
                "pipelineClass": "FluxPipeline",
                "loras": [{"name": "ink", "uri": "hf://c/Ink", "scale": 0.5}],
            }
        },
        ["device_map"],
    ),
    "serving": (
        """a/b --max-generated-image-size 4096 --init-timeout 900 --served-model-name x y/z
        --default-sampling-params
        '{"0": {"num_inference_steps": 4, "guidance_scale": 0, "width": 64, "height": 32, "seed": 1}}'""",
        {
            "serving": {
                "aliases": ["x", "y/z"],
                "limits": {"maxPixels": 4096},
                "defaults": {"steps": 4, "guidance": 0, "size": "64x32"},
            },
            "rollout": {"startupTimeoutSeconds": 900},
        },
        ["seed in --default-sampling-params"],
    ),
    "attention by role": (
        "a/b -dac.default.backend TORCH_SDPA -dac.per_role.cross.backend SAGE_ATTN",
        {"attentionBackend": "native"},
        ["per_role"],
    ),
    "flags without the flag that they need": (
        "a/b --hsdp-shard-size 2 --lora-scale 2 --host-weight-runtime-root /a",
        {},
        ["--hsdp-shard-size", "--lora-scale", "--host-weight-runtime-root"],
    ),
    "docker": (
        "docker run --gpus all -e A=1 vllm/vllm-omni:v0.18.0 vllm serve a/b --omni",
        {},
        ["The command around vllm serve (docker)", "A"],
    ),
}


@pytest.mark.parametrize(("command", "fields", "warned"), (REAL | MORE).values(), ids=REAL | MORE)
def test_what_has_an_equal_is_converted_and_the_rest_is_named(command, fields, warned):
    result, (converted,) = convert(*shlex.split(command))
    spec = converted["spec"]
    assert spec == fields | {"model": {"uri": spec["model"]["uri"]} | fields.get("model", {})}
    warnings = [line for line in result.stderr.splitlines() if line.startswith("warning: ")]
    assert len(warnings) == len(warned), warnings
    assert all(line.startswith(f"warning: {flag} ") for line, flag in zip(warnings, warned, strict=True))


@pytest.mark.parametrize("flag", sorted(flags.KNOWN - {"--omni"}))
def test_no_flag_is_dropped_in_silence(flag):
    value = [] if flag in (*flags.SWITCHES, *flags.OPPOSITES) else ["2"]
    result, objects = convert("a/b", flag, *value)
    assert (
        result.stderr or objects != convert("a/b")[1] or flag in ("--pin-cpu-memory", "--dlo-use-allgather")
    )


def test_a_pasted_command_may_be_one_word():
    command = f"vllm serve {WAN} --omni \\\n  --enable-layerwise-offload"
    assert convert(command)[1][0]["spec"] == {"model": {"uri": f"hf://{WAN}"}, "offload": LAYER}


def test_a_relative_path_is_made_absolute_and_the_user_is_told_where_it_must_be(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result, (converted,) = convert("vllm", "serve", "./wan")
    assert converted["spec"]["model"]["uri"] == f"file://{tmp_path}/wan"
    assert "pvc://" in result.stderr


def test_secrets_are_never_printed():
    command = (
        "HF_TOKEN=hush AWS_SECRET_ACCESS_KEY=hush vllm serve a/b --api-key hush hush2 --ssl-password hush"
    )
    result, (converted,) = convert(*command.split())
    assert converted["spec"]["serving"]["apiKeySecretRef"] == {"name": "b-api-key"}
    assert converted["spec"]["model"]["tokenSecretRef"] == {"name": "b-hf-token"}
    assert "hush" not in result.output


def test_strict_fails_for_a_warning_and_not_for_a_note():
    assert convert("--strict", "a/b", "--port", "1")[0].exit_code == 0
    result, objects = convert("--strict", "a/b", "--cfg-parallel-size", "2")
    assert (result.exit_code, objects) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("a/b --enable-layerwise-ofload", "Did you mean --enable-layerwise-offload?"),
        ("a/b --usp two", "--usp must be a whole number"),
        ("a/b --usp 2 --sequence-parallel-size 4", "--usp times --ring is 2"),
        ("a/b --usp 0", "--usp must be at least 1"),
        ("a/b --flow-shift nan", "--flow-shift must be a number"),
        ("a/b --dtype", "--dtype needs a value"),
        ("a/b --use-hsdp=false", "--use-hsdp takes no value"),
        ("a/b --cache-config [1]", "--cache-config must be a JSON object"),
        ("a/b --cache-config {a: 1}", "single quotes"),
        ("a/b c/d", "'c/d' belongs to no flag"),
        ("a/b --num-gpus 3 -tp 2", "--num-gpus is 3"),
        ("a/b --use-hsdp --usp 4 --hsdp-shard-size 2", "the other flags use 4 GPUs"),
        ("a/b --use-hsdp --hsdp-shard-size 2 -q fp8", "HsdpConflict"),
        ('a/b --default-sampling-params {"seed":1}', "needs a stage"),
    ],
)
def test_a_bad_command_prints_the_cause_and_no_manifest(arguments, words):
    result, objects = convert(*arguments.split())
    assert (result.exit_code, objects) == (1, [])
    assert words in result.stderr
