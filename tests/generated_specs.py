"""Seeded specs over the whole schema: mostly sound, with values at, past and beside every bound."""

import random
import re

from diffusion_api import crd
from tests.specs import BAD_URIS, GOOD_URIS

SCHEMA, POOL_SCHEMA = (crd.root_schema(kind)["properties"]["spec"] for kind in crd.KINDS)
del SCHEMA["properties"]["pool"]  # Nearly every generated member would be refused for the same reason.
WORDS = [
    *(
        "a",
        "cpu",
        "emulated",
        "fp16",
        "a.b",
        "a-b",
        "a_b",
        "A",
        "-a",
        "a-",
        "",
        " ",
        "a b",
        "é",
        "a\n",
        "a..b",
    ),
    *("nvidia.com/gpu", "a/b/c", "x.safetensors", "64x64", "0x64", "1Gi", "0.5", "1e3", "500m", "-1", "1GB"),
]
JUNK = [None, True, 0, 1.5, 2.0, "2", "true", [], [None], {}, {"unknown": 1}]
# The fields that the rules read turn up more often than the rest.
RULED = {
    "offload",
    "layerOptions",
    "dit",
    "text_encoder",
    "weightTransfer",
    "parallel",
    "dataParallelSize",
    "cache",
    "backend",
    "promptEmbeddings",
}


def generate(seed, schema=SCHEMA):
    rng = random.Random(seed)
    return _value(rng, "spec", schema, wildness=rng.choice([0, 0, 0.02, 0.1]))


def _value(rng, name, schema, wildness):
    wild = rng.random() < wildness
    if wild and name != "spec" and rng.random() < 0.4:
        return rng.choice(JUNK)
    if "enum" in schema:
        return rng.choice(schema["enum"]).title() if wild else rng.choice(schema["enum"])
    if "properties" in schema:
        required = () if wild else schema.get("required", ())
        if name == "offload" and rng.random() < 0.7:  # Only a rule asks for it, and not under mode: auto.
            required = [*required, "components"]
        chosen = {
            k: s
            for k, s in schema["properties"].items()
            if k in required or rng.random() < (0.7 if k in RULED else 0.3)
        }
        return {key: _value(rng, key, child, wildness) for key, child in chosen.items()}
    match schema.get("type"):
        case "boolean":
            return rng.random() < 0.5
        case "integer" | "number":
            low, high = schema["minimum"], schema["maximum"]
            return rng.choice([low - 1, high + 1, low + 0.5] if wild else [low, low, low + 1, high])
        case "array":
            count = rng.choice([0, schema["maxItems"], schema["maxItems"] + 1] if wild else [1, 2])
            return [_value(rng, name, schema["items"], 0 if wild else wildness) for _ in range(count)]
        case "object" if "additionalProperties" in schema:
            sizes = [schema["maxProperties"], schema["maxProperties"] + 1]
            keys = (
                rng.choice([WORDS[:12], ["a" * 64], *([f"c{n}" for n in range(size)] for size in sizes)])
                if wild
                else ["vae"]
            )
            return {
                key: _value(rng, key, schema["additionalProperties"], 0 if wild else wildness) for key in keys
            }
        case "object":
            return {"spec": {"anything": [1, {"goes": None}]}}
    return _text(rng, name, schema, wild)


def _text(rng, name, schema, wild):
    if name in ("uri", "configUri", "loraFolder"):
        return rng.choice([*BAD_URIS, *(f"file:///{'é' * n}" for n in (1016, 1017))] if wild else GOOD_URIS)
    numbers = [0, 7, -1, 2**53 - 1, 2**53] if "x-kubernetes-int-or-string" in schema else []
    if wild:
        return rng.choice([*WORDS, "a" * schema["maxLength"], "a" * (schema["maxLength"] + 1), *numbers * 3])
    return rng.choice(
        [word for word in WORDS if re.fullmatch(schema.get("pattern", ".+"), word)] + numbers[:2]
    )
