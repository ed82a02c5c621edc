"""Manifests as people save them. A cluster test holds each verdict here against kubectl's own."""

import json

from tests.specs import MODEL, resource

HEAD = "apiVersion: offload.diffusion.dev/v1alpha1\nkind: DiffusionDeployment\nmetadata:\n  name: a\n"
SPEC = "spec:\n  model: {uri: 'hf://owner/name'}\n"
PLAIN = HEAD + SPEC
JSON = json.dumps(resource("a", MODEL), indent="\t")
OTHER = "apiVersion: v1\nkind: ConfigMap\nmetadata: {name: other}\n"


def _listed(kind, version):
    return f"apiVersion: {version}\nkind: {kind}\nitems:\n- " + PLAIN.replace("\n", "\n  ")


def _with(line):
    return f"{PLAIN}  {line}\n"


def _metadata(line):
    return f"{HEAD}  {line}\n{SPEC}"


def _limits(requests):
    return _with(f"resources: {{limits: &l {{cpu: 1}}, requests: {requests}}}")


# name: (text or bytes, the specs that are read, less the model)
ACCEPTED = {
    "crlf": (f"---\n{PLAIN}---\n{PLAIN}".replace("\n", "\r\n"), [{}, {}]),
    "cr": (PLAIN.replace("\n", "\r"), [{}]),
    "bom": (PLAIN.encode("utf-8-sig"), [{}]),
    "bom before a separator": (f"---\n{PLAIN}".encode("utf-8-sig"), [{}]),
    "joined files with boms": (f"{PLAIN}---\n\ufeff{PLAIN}", [{}, {}]),
    "utf-16": (PLAIN.replace("\n", "\r\n").encode("utf-16"), [{}]),
    "utf-16 big-endian": (b"\xfe\xff" + PLAIN.encode("utf-16-be"), [{}]),
    "latin-1 comment": (f"# modèle\n{PLAIN}".encode("latin-1"), [{}]),
    "empty documents": (f"---\n--- # none\n# none\n---\nnull\n---\n{PLAIN}...\n---\n", [{}]),
    "other kinds": (f"{OTHER}---\n{PLAIN}", [{}]),
    "list": (_listed("List", "v1"), [{}]),
    "typed list": (_listed("DiffusionDeploymentList", "offload.diffusion.dev/v1alpha1"), [{}]),
    "json": (JSON, [{}]),
    "json in utf-16": (JSON.encode("utf-16"), [{}]),
    "json stream": (f"{JSON}\n{JSON}\n", [{}, {}]),
    "json and yaml": (f"{JSON}\n---\n{JSON}\n---\n{PLAIN}", [{}, {}, {}]),
    "json with a trailing comma": (JSON[:-1] + ",}", [{}]),
    "json escapes": (
        JSON.replace('"name": "a"', r'"name": "a", "annotations": {"a\/b": "\ud83d\ude00 \\ud83d"}'),
        [{}],
    ),
    "null fields": (_with("offload:\n  replicas: ~\n  unknown: null"), [{}]),
    "null label": (_metadata("labels: {a: null}"), [{}]),
    "repeated key": (_with("replicas: 3\n  replicas: 2"), [{"replicas": 2}]),
    "tab after a colon": (_with("replicas:\t2"), [{"replicas": 2}]),
    **{
        f"number {word}": (_with(f"replicas: {word}"), [{"replicas": number}])
        for word, number in {"2.0": 2, "1e1": 10, "010": 8, "09": 9, "0o7": 7, "0x10": 16, "1_0": 10}.items()
    },
    **{
        f"text {word}": (_with(f"image: {word}"), [{"image": word.split()[-1]}])
        for word in ("1:30", "2024-01-01", "=", "!!str 12")
    },
    **{
        f"true as {word}": (
            _with(f"cache: {{promptEmbeddings: {word}}}"),
            [{"cache": {"promptEmbeddings": True}}],
        )
        for word in ("y", "Yes", "ON")
    },
    "anchors": (
        _limits("{<<: *l, cpu: 500m}"),
        [{"resources": {"limits": {"cpu": 1}, "requests": {"cpu": "500m"}}}],
    ),
    "a later merge wins": (
        _limits("{cpu: 500m, <<: *l}"),
        [{"resources": {"limits": {"cpu": 1}, "requests": {"cpu": 1}}}],
    ),
    "longest name": (PLAIN.replace("name: a", f"name: {'a' * 63}"), [{}]),
}

# name: (text or bytes, reason, line)
REFUSED = {
    "utf-16 without a mark": (PLAIN.encode("utf-16-le"), "InvalidManifest", 1),
    "tab indentation": (PLAIN.replace("  model", "\tmodel"), "InvalidManifest", 6),
    "open quote": (_with("image: 'a"), "InvalidManifest", 8),
    "unrendered template": (_with("image: {{ .Values.image }}"), "InvalidManifest", 7),
    "unknown alias": (_with("cache: *none"), "InvalidManifest", 7),
    "circular alias": (_with("cache: &c {backend: *c}"), "InvalidManifest", 7),
    "infinity": (_with("replicas: .inf"), "InvalidManifest", 7),
    "text after a separator": (f"{PLAIN}--- {{}}\n", "InvalidManifest", 7),
    "yaml after a json stream": (f"{JSON}\n{JSON}\n---\n{PLAIN}", "InvalidManifest", 25),
    "json array": (f"[{JSON}]", "InvalidManifest", 1),
    "no kind": ("# a\na: 1\n", "InvalidManifest", 2),
    "wrong version": (PLAIN.replace("v1alpha1", "v1"), "InvalidField", 1),
    "misspelt kind": (PLAIN.replace("Deployment", "deployment"), "InvalidField", 2),
    "unindented field": (f"{PLAIN}replicas: 2\n", "InvalidField", 7),
    "unknown metadata": (_metadata("label: {a: b}"), "InvalidField", 5),
    "number as a label": (_metadata("labels: {a: 1}"), "InvalidField", 5),
    "space in a label": (_metadata("labels: {a: b c}"), "InvalidField", 5),
    "bad label key": (_metadata("labels: {a/b/c: d}"), "InvalidField", 5),
    "boolean annotation": (_metadata("annotations: {a: true}"), "InvalidField", 5),
    "no spec": (HEAD, "InvalidField", 1),
    "quoted number": (f"{OTHER}---\r\n" + _with('replicas: "2"'), "InvalidField", 11),
    "number in json": (f"\n{JSON}".replace('"hf://owner/name"', "1"), "InvalidField", 10),
    "off for none": (_with("quantization: off"), "InvalidField", 7),
    "null item": (_with("imagePullSecrets: [null]"), "InvalidField", 7),
    "fractional quantity": (_with("resources: {limits: {cpu: 0.5}}"), "InvalidField", 7),
    **{
        f"name {name[:12]}": (PLAIN.replace("name: a", f"name: {name}"), "InvalidName", 4)
        for name in ("a" * 64, "flux.1-dev", "1flux", "Flux", "flux-")
    },
}


def save(folder, content):
    path = folder / "manifest.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
