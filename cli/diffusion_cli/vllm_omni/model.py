"""Converts the flags that say which weights to load, and how."""

import re
from pathlib import PurePosixPath
from typing import Any

from diffusion_api.record import clip
from diffusion_cli import migration
from diffusion_cli.vllm_omni.command_line import BadCommandLine, CommandLine
from diffusion_cli.vllm_omni.conversion import Conversion

_DTYPES = {"half": "float16", "float": "float32", "fp16": "float16", "bf16": "bfloat16", "fp32": "float32"}
_QUANTIZATION_CONFIG = "--diffusion-quantization-config"


def convert_model(line: CommandLine, result: Conversion) -> None:
    loading = line.mapping("--diffusers-load-kwargs")  # Its keys win over the flags.
    dtype, revision = line.text("--dtype"), line.text("--revision")
    if dtype := loading.pop("torch_dtype", None) or dtype:
        dtype = str(dtype).removeprefix("torch.")
        result.set("model.dtype", _DTYPES.get(dtype, dtype))
    if revision := loading.pop("revision", None) or revision:
        if re.fullmatch("hf://[^@]*", uri := result.spec["model"]["uri"]):
            result.set("model.uri", f"{uri}@{revision}")
        else:
            result.no_equal("--revision", "It applies only to a Hub repository whose URI names no revision.")
    result.set("model.variant", loading.pop("variant", None))
    result.no_equal_keys("--diffusers-load-kwargs", loading)
    if pipeline := line.text("--model-class-name"):
        result.set("model.pipelineClass", pipeline)
        result.tell("--model-class-name", "becomes model.pipelineClass, which must be a class of diffusers.")
    if line.switch("--vae-use-tiling"):
        result.set("model.vaeTiling", True)
        line.switch("--vae-use-slicing")  # vaeTiling slices too.
    if (shift := line.number("--flow-shift")) is not None:
        result.set("model.scheduler.config.flow_shift", shift)
        result.tell(
            "--flow-shift",
            "becomes flow_shift in model.scheduler.config, as Wan's scheduler calls it. For a "
            "FlowMatchEulerDiscreteScheduler, rename it to shift.",
        )


def convert_quantization(line: CommandLine, result: Conversion) -> None:
    config, method = line.mapping(_QUANTIZATION_CONFIG), line.text("--quantization")
    flag = _QUANTIZATION_CONFIG if "method" in config else "--quantization"
    method = config.pop("method", method)
    if method in ("fp8", "int8"):
        result.set("quantization", method)
        result.changed(f"{flag} {method}", "quantises only weights here. Compute stays in the model's dtype.")
    elif method == "gguf" and (source := _gguf_source(config.get("gguf_model"))):
        del config["gguf_model"]
        result.set("model.components.transformer", source)
    elif method not in (None, "none"):
        result.no_equal(
            f"{flag} {clip(str(method), 64)}",
            "quantization takes int8 or fp8. For a file that is quantised already, give its URI in "
            "model.components.transformer.",
        )
    result.no_equal_keys(_QUANTIZATION_CONFIG, config)


def _gguf_source(given: object) -> dict[str, str] | None:
    """Where a GGUF file is, if `given` is its path or OWNER/REPOSITORY/FILE."""
    if not isinstance(given, str) or not given.endswith(".gguf"):
        return None
    if given.startswith("/"):
        return {"uri": migration.model_uri(given)}
    found = re.fullmatch("([^./][^/]*/[^/]+)/(.+)", given)
    return {"uri": migration.model_uri(found[1]), "weightName": found[2]} if found else None


def convert_loras(line: CommandLine, result: Conversion) -> None:
    if not (paths := line.texts("--lora-path")):
        return
    backend, scale = line.text("--lora-backend") or "peft", line.number("--lora-scale")
    if backend not in ("peft", "distill"):
        raise BadCommandLine("--lora-backend must be peft or distill.")
    names = [migration.name_for(PurePosixPath(path).name.removesuffix(".safetensors")) for path in paths]
    if len(set(names)) < len(names):
        names = [f"{name[:58]}-{number}" for number, name in enumerate(names, 1)]
    loras: list[dict[str, Any]] = [
        {"name": name, "uri": migration.model_uri(path)} | ({} if scale is None else {"scale": scale})
        for name, path in zip(names, paths, strict=True)
    ]
    if backend == "peft":
        result.tell("--lora-path", f"becomes model.loras. A request picks by name: {', '.join(names)}.")
    else:
        loras = [lora | {"default": True} for lora in loras]
        if len(loras) == 2:  # The files for high noise and for low noise, in that order.
            loras[0]["component"], loras[1]["component"] = "transformer", "transformer_2"
        result.tell(
            "--lora-backend distill", "becomes default LoRAs, which apply unless a request names any."
        )
    result.set("model.loras", loras)
