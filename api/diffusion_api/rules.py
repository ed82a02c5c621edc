"""The validation rules that span several fields.

Each is written twice: in CEL for the API server, and in Python for everything else. Both forms are true when
a spec is *broken*. A property test against a real API server checks that they agree.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from diffusion_api import resource_checks, uri
from diffusion_api.policy import Policy, legacy_strategy
from diffusion_api.reasons import Reason
from diffusion_api.spec import ACCELERATORS, Autoscaling, LayerOptions, LegacyOffload, Model, Spec, WorkerSpec

NAME_PATTERN = "[a-z]([-a-z0-9]{0,61}[a-z0-9])?"
NAME_MESSAGE = f"{Reason.INVALID_NAME}: {Reason.INVALID_NAME.meaning} {Reason.INVALID_NAME.hint}"
_COMPONENT_NAME = "[A-Za-z0-9_]{1,63}"


@dataclass(frozen=True)
class Rule:
    """One validation rule, as a CEL expression and as the equivalent Python function."""

    reason: Reason
    field: str  # The dotted path below `spec` at which the error is reported.
    cel: str
    broken: Callable[[WorkerSpec, Policy], bool]
    text: str = ""  # The message, for rules that share a reason. Others use the reason's meaning and hint.
    # The API server lets an update pass that leaves this field of `spec` as it is. A resource that was stored
    # before the rule existed can then still be scaled and edited.
    only_on_change_of: str = ""

    @property
    def message(self) -> str:
        return f"{self.reason}: {self.text or f'{self.reason.meaning} {self.reason.hint}'}"


def _get(path: str, default: str) -> str:
    """CEL for the value at a dotted path, or `default` if it is absent."""
    return f"self.?{path.replace('.', '.?')}.orValue({default})"


def has(path: str) -> str:
    """CEL for whether a dotted path is set."""
    return f"self.?{path.replace('.', '.?')}.hasValue()"


def _selects(component: str) -> str:
    """CEL for whether an `offload` that is set covers a component.

    It avoids `orValue`, because the API server cannot bound the cost of a search in that list.
    """
    return f"(!has(self.offload.components) || '{component}' in self.offload.components)"


def _option(component: str, name: str, default: str) -> str:
    return _get(f"offload.layerOptions.{component}.{name}", default)


def _legacy(name: str, default: str) -> str:
    return _get(f"legacyOffload.{name}", default)


_NONE, _EMPTY = "'none'", "''"
_DIT_GATHERS = _option("dit", "weightTransfer", _EMPTY) + " == 'allgather'"
_ENCODER_GATHERS = _option("text_encoder", "weightTransfer", _EMPTY) + " == 'allgather'"
_DIT_RESIDENTS = _option("dit", "residentLayers", "0") + " > 0"
_DLO = _legacy("enableDistributedLayerwiseOffload", "false")
_DLO_GATHERS = _legacy("dloUseAllgather", "true")
_DLO_RESIDENTS = _legacy("dloResidentLayers", "0") + " > 0"
_GATHERS = f"(has(self.offload) ? {_DIT_GATHERS} || {_ENCODER_GATHERS} : {_DLO} && {_DLO_GATHERS})"
_LEGACY_STRATEGY = (
    f"({_DLO} ? 'distributed' : {_legacy('enableLayerwiseOffload', 'false')} ? 'layer' : "
    f"{_legacy('enableCpuOffload', 'false')} ? 'module' : 'none')"
)
_STRATEGY = (
    f"(self.offload.mode == 'layer' && ({_DIT_GATHERS} || {_ENCODER_GATHERS} || {_DIT_RESIDENTS}) "
    "? 'distributed' : self.offload.mode)"
)
_DATA_PARALLEL = _get("parallel.dataParallelSize", "1") + " > 1"
_TENSOR_PARALLEL = _get("parallel.tensorParallelSize", "1") + " > 1"
_CONTEXT_PARALLEL = _get("parallel.contextParallelSize", "1") + " > 1"
_SHARES_WEIGHTS = f"({_DATA_PARALLEL} || {_CONTEXT_PARALLEL})"
_QUANTISED = _get("quantization", _NONE) + " != 'none'"
_HSDP = _get("parallel.useHsdp", "false")
_CACHED = _get("cache.backend", _NONE) + " != 'none'"
_CONCURRENCY = "serving.maxConcurrentRequests"
_CONCURRENT = _get(_CONCURRENCY, "1") + " > 1"
_MODE = _get("offload.mode", _EMPTY)
_SELECTS_DIT, _SELECTS_ENCODER = _selects("dit"), _selects("text_encoder")
_TYPE = _get("accelerator.type", "'cuda'")
_DTYPE = _get("model.dtype", "'auto'")
_WITHOUT_FP8 = [name for name in ACCELERATORS if name not in ("cuda", "emulated")]
_NOT_BFLOAT16 = ["float16", "float32"]
_DIT_OPTIONS, _ENCODER_OPTIONS = has("offload.layerOptions.dit"), has("offload.layerOptions.text_encoder")

_LEGACY_OPTIONS = (
    "dlo_use_allgather",
    "dlo_resident_layers",
    "dlo_host_registration_limit_gib",
    "host_weight_runtime_mode",
)


def changed_legacy_options(spec: WorkerSpec) -> list[str]:
    """The legacy options that differ from their defaults, by their names in a manifest."""
    fields = {name: LegacyOffload.model_fields[name] for name in _LEGACY_OPTIONS}
    return [str(f.alias) for name, f in fields.items() if getattr(spec.legacy_offload, name) != f.default]


def _options(spec: WorkerSpec) -> LayerOptions:
    return spec.offload.layer_options if spec.offload else LayerOptions()


def _scaling(spec: Spec) -> Autoscaling:
    return spec.autoscaling or Autoscaling()


def _ranks_skip_blocks(spec: WorkerSpec) -> bool:
    return spec.parallel.data_parallel_size > 1 and spec.cache.backend != "none"


def _residents_gather(spec: WorkerSpec, policy: Policy) -> bool:
    legacy = spec.legacy_offload
    compact = policy.resident_layers > 0 and "dit" in policy.allgather
    return compact or (legacy.dlo_resident_layers > 0 and legacy.dlo_use_allgather)


def _streams_the_dit(policy: Policy) -> bool:
    return "dit" in policy.components and policy.strategy != "model_level"


def _has_collectives(spec: WorkerSpec, policy: Policy) -> bool:
    parallel = spec.parallel
    gathers = parallel.layout.weight_group_size > 1 and bool(policy.allgather)
    return gathers or parallel.sharded or parallel.layout.splits_requests


def _has_unusable_options(spec: WorkerSpec, policy: Policy) -> bool:
    """`mode: auto` chooses the resident blocks itself, so of the layer options it takes only AllGather."""
    usable = policy.allgather if policy.strategy == "auto" else []
    return policy.strategy in ("model_level", "auto") and any(n not in usable for n in _options(spec).given())


def _always_falls_back(spec: WorkerSpec) -> bool:
    parallel = spec.parallel
    weights_rearranged = spec.quantization != "none" or parallel.use_hsdp or parallel.tensor_parallel_size > 1
    return weights_rearranged or spec.accelerator.type == "cpu"


def _is_job_store(text: str | None) -> bool:
    if text is None:
        return True
    return (
        bool(re.fullmatch(uri.JOB_STORE_FORM, text))
        and uri.is_well_formed(text)
        and not uri.has_parent_segment(text)
    )


def has_two_bucket_secrets(spec: WorkerSpec) -> bool:
    return (
        len({spec.model.credentials_secret_ref, spec.serving.job_store.credentials_secret_ref} - {None}) > 1
    )


def _uri_rules(
    field: str, label: str, any_of: str, one: str, uris: Callable[[Model], list[str]]
) -> tuple[Rule, Rule]:
    """The rules for a field that holds model URIs.

    `any_of` is a CEL expression in which {} stands for the test of one URI, and `one` is that URI.
    """
    malformed = f"!{one}.matches(r'^({uri.FORM})$') || {one}.matches(r'{uri.CLAIM_TOO_LONG}')"
    return (
        Rule(
            Reason.INVALID_FIELD,
            field,
            any_of.format(malformed),
            lambda spec, _: not all(map(uri.is_well_formed, uris(spec.model))),
            f"{label} has no known form. Use hf://owner/name[@revision], pvc://claim/path, "
            "s3://bucket/prefix (or gs:// or az://) or file:///absolute/path.",
        ),
        Rule(
            Reason.INVALID_FIELD,
            field,
            any_of.format(f"{one}.matches(r'{uri.PARENT_SEGMENT}')"),
            lambda spec, _: any(map(uri.has_parent_segment, uris(spec.model))),
            f"{label} has a '..' segment, which could lead out of its PVC. Give the path from the top.",
        ),
    )


def _resources_rule(field: str, cel: str, broken: Callable[[Spec], bool], text: str) -> Rule:
    """A rule for amounts with which no pod can run.

    A podTemplate may replace the amounts, and CEL cannot look into it. Such a spec only gets a warning.
    """

    def applies(spec: WorkerSpec, _: Policy) -> bool:
        return isinstance(spec, Spec) and "pod_template" not in spec.model_fields_set and broken(spec)

    return Rule(Reason.INVALID_FIELD, field, f"!has(self.podTemplate) && {cel}", applies, text, "resources")


def _amount(path: str) -> str:
    """CEL for the quantity at a dotted path that is set.

    It avoids `string()`, because the API server cannot bound that result's cost and would refuse the CRD.
    """
    return f"(type(self.{path}) == int ? quantity('0').add(int(self.{path})) : quantity(self.{path}))"


def _request_rule(name: str) -> Rule:
    """The rule that the request for one resource is not above its limit."""
    request, limit = (f"resources.{side}.{name.replace('-', '__dash__')}" for side in ("requests", "limits"))
    return _resources_rule(
        "resources.requests",
        f"{has(request)} && {has(limit)} && {_amount(request)}.isGreaterThan({_amount(limit)})",
        lambda spec: resource_checks.exceeds_limit(spec.resources, name),
        f"resources.requests.{name} is above resources.limits.{name}, so Kubernetes would refuse the pod. "
        "Lower the request, or raise the limit.",
    )


_MIN_REPLICAS = _get("autoscaling.minReplicas", "1")
_MEMORY_LIMIT = "resources.limits.memory"
_JOBS_URI, _JOBS_SECRET = "serving.jobStore.uri", "serving.jobStore.credentialsSecretRef"
_COMPONENT = "self.model.components[k]"

RULES = (
    Rule(
        Reason.ALLGATHER_CACHE_CONFLICT,
        "cache.backend",
        f"{_DATA_PARALLEL} && {_CACHED} && {_GATHERS}",
        lambda spec, policy: _ranks_skip_blocks(spec) and bool(policy.allgather),
    ),
    Rule(
        Reason.ALLGATHER_PROMPT_CACHE_CONFLICT,
        "cache.promptEmbeddings",
        f"{_DATA_PARALLEL} && {_get('cache.promptEmbeddings', 'false')} && {_ENCODER_GATHERS}",
        lambda spec, policy: (
            spec.parallel.data_parallel_size > 1
            and spec.cache.prompt_embeddings
            and "text_encoder" in policy.allgather
        ),
    ),
    Rule(
        Reason.RESIDENT_LAYERS_NEED_RANK_LOCAL,
        "",
        f"({_DIT_RESIDENTS} && {_DIT_GATHERS}) || ({_DLO_RESIDENTS} && {_DLO_GATHERS})",
        _residents_gather,
    ),
    Rule(
        Reason.RESIDENT_LAYERS_ONLY_FOR_DIT,
        "offload.layerOptions.text_encoder.residentLayers",
        _option("text_encoder", "residentLayers", "0") + " > 0",
        lambda spec, _: (given := _options(spec).text_encoder) is not None and given.resident_layers > 0,
    ),
    Rule(
        Reason.LAYER_OPTIONS_NEED_LAYER_MODE,
        "offload.layerOptions",
        f"({_DIT_OPTIONS} || {_ENCODER_OPTIONS}) && (self.offload.mode == 'module' || self.offload.mode == "
        f"'auto' && ({_DIT_OPTIONS} && !({_DIT_GATHERS}) || {_ENCODER_OPTIONS} && !({_ENCODER_GATHERS})))",
        _has_unusable_options,
    ),
    Rule(
        Reason.INVALID_FIELD,
        "offload.components",
        "has(self.offload) && self.offload.mode != 'auto' && !has(self.offload.components)",
        lambda spec, _: spec.offload is not None and not spec.chooses_offload and not spec.offload.components,
        "spec.offload.components is required. Add it, as in [dit, text_encoder], or use mode: auto.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "offload.compression",
        f"{_get('offload.compression', _EMPTY)} == 'lossless' && !has(self.hostStore) && "
        f"!{_get('offload.pinMemory', _legacy('pinCpuMemory', 'true'))}",
        lambda spec, policy: (
            spec.offload is not None
            and spec.offload.compression == "lossless"
            and spec.host_store is None
            and not policy.pin_memory
        ),
        "offload.compression is lossless, but weights that are not pinned are read from the checkpoint as "
        "they are. Set offload.pinMemory: true, add a hostStore, or remove offload.compression.",
    ),
    Rule(
        Reason.LAYER_OPTIONS_FOR_UNSELECTED_COMPONENT,
        "offload.layerOptions",
        f"({_DIT_OPTIONS} && !{_SELECTS_DIT}) || ({_ENCODER_OPTIONS} && !{_SELECTS_ENCODER})",
        lambda spec, policy: any(name not in policy.components for name in _options(spec).given()),
    ),
    Rule(
        Reason.LEGACY_OPTION_CONFLICT,
        "legacyOffload",
        f"has(self.offload) && (!{_DLO_GATHERS} || {_DLO_RESIDENTS} || "
        f"{_legacy('dloHostRegistrationLimitGib', '0.0')} > 0.0 || "
        f"{_legacy('hostWeightRuntimeMode', repr('disabled'))} != 'disabled')",
        lambda spec, _: spec.offload is not None and bool(changed_legacy_options(spec)),
    ),
    Rule(
        Reason.LEGACY_STRATEGY_CONFLICT,
        "legacyOffload",
        f"has(self.offload) && !({_LEGACY_STRATEGY} in ['none', {_STRATEGY}])",
        lambda spec, policy: legacy_strategy(spec.legacy_offload) not in ("none", policy.strategy),
    ),
    Rule(
        Reason.ALLGATHER_HSDP_CONFLICT,
        "parallel.useHsdp",
        f"{_HSDP} && {_GATHERS}",
        lambda spec, policy: spec.parallel.use_hsdp and bool(policy.allgather),
    ),
    Rule(
        Reason.HSDP_CACHE_CONFLICT,
        "cache.backend",
        f"{_HSDP} && {_DATA_PARALLEL} && {_CACHED}",
        lambda spec, _: spec.parallel.use_hsdp and _ranks_skip_blocks(spec),
    ),
    Rule(
        Reason.HSDP_CONFLICT,
        "parallel.useHsdp",
        f"{_HSDP} && {_SHARES_WEIGHTS} && ({_QUANTISED} || (has(self.offload) ? "
        f"self.offload.mode == 'module' && {_SELECTS_DIT} : {_LEGACY_STRATEGY} == 'module'))",
        lambda spec, policy: (
            spec.parallel.sharded
            and (
                spec.quantization != "none"
                or (policy.strategy == "model_level" and "dit" in policy.components)
            )
        ),
    ),
    Rule(
        Reason.FP8_CONFLICT,
        "quantization",
        f"{_get('quantization', _NONE)} == 'fp8-dynamic' && ({_TYPE} in {_WITHOUT_FP8} || "
        f"((!has(self.model.components) || size(self.model.components) == 0) "
        f"&& {_DTYPE} in {_NOT_BFLOAT16}))",
        lambda spec, _: (
            spec.quantization == "fp8-dynamic"
            and (
                spec.accelerator.type in _WITHOUT_FP8
                # A component may have a dtype of its own, and only a worker knows which is the DiT.
                or (not spec.model.components and spec.model.dtype in _NOT_BFLOAT16)
            )
        ),
    ),
    Rule(
        Reason.TENSOR_PARALLEL_CONFLICT,
        "model.loras",
        f"{_TENSOR_PARALLEL} && has(self.model.loras) && size(self.model.loras) > 0",
        lambda spec, _: spec.parallel.tensor_parallel_size > 1 and bool(spec.model.loras),
        "model.loras cannot be used with parallel.tensorParallelSize above 1: a model's plan splits its own "
        "layers, not a LoRA's. Merge the LoRA into the checkpoint, or use tensorParallelSize: 1.",
    ),
    Rule(
        Reason.TENSOR_PARALLEL_CONFLICT,
        "model.loraFolder",
        f"{_TENSOR_PARALLEL} && has(self.model.loraFolder)",
        lambda spec, _: spec.parallel.tensor_parallel_size > 1 and spec.model.lora_folder is not None,
        "model.loraFolder cannot be used with parallel.tensorParallelSize above 1: a model's plan splits its "
        "own layers, not a LoRA's. Use tensorParallelSize: 1.",
    ),
    Rule(
        Reason.TENSOR_PARALLEL_CONFLICT,
        "compile",
        f"{_TENSOR_PARALLEL} && {_get('compile', 'false')} && "
        f"{_get('cache.backend', _NONE)} in ['first_block', 'cache_dit']",
        lambda spec, _: (
            spec.parallel.tensor_parallel_size > 1
            and bool(spec.compile)
            and spec.cache.backend in ("first_block", "cache_dit")
        ),
        "compile cannot be used with first_block or cache_dit when parallel.tensorParallelSize is above 1: "
        "each rank tunes its own kernels, so they could disagree on what to skip. Use mag_cache, or compile: "
        "false.",
    ),
    Rule(
        Reason.CONTEXT_PARALLEL_CONFLICT,
        "cache.backend",
        f"{_CONTEXT_PARALLEL} && {_get('cache.backend', _NONE)} == 'cache_dit'",
        lambda spec, _: spec.parallel.context_parallel_size > 1 and spec.cache.backend == "cache_dit",
    ),
    Rule(
        Reason.CONCURRENCY_NEEDS_STREAMING,
        _CONCURRENCY,
        f"{_CONCURRENT} && !(has(self.offload) ? self.offload.mode != 'module' && "
        f"{_SELECTS_DIT} : {_LEGACY_STRATEGY} in ['layer', 'distributed'])",
        lambda spec, policy: spec.serving.max_concurrent_requests > 1 and not _streams_the_dit(policy),
    ),
    Rule(
        Reason.CONCURRENCY_COLLECTIVE_CONFLICT,
        _CONCURRENCY,
        f"{_CONCURRENT} && ({_TENSOR_PARALLEL} || {_CONTEXT_PARALLEL} || "
        f"({_DATA_PARALLEL} && ({_HSDP} || {_GATHERS})))",
        lambda spec, policy: spec.serving.max_concurrent_requests > 1 and _has_collectives(spec, policy),
    ),
    Rule(
        Reason.FALLBACK_CERTAIN,
        "fallbackPolicy",
        f"{_get('fallbackPolicy', _EMPTY)} == 'Fail' && (has(self.offload) || {_LEGACY_STRATEGY} != 'none') "
        f"&& {_MODE} != 'auto' && ({_QUANTISED} || {_HSDP} || {_TENSOR_PARALLEL} || {_TYPE} == 'cpu')",
        lambda spec, policy: (
            spec.fallback_policy == "Fail"
            and policy.strategy not in ("none", "auto")
            and _always_falls_back(spec)
        ),
    ),
    *_uri_rules("model.uri", "model.uri", "{}", "self.model.uri", lambda model: [model.uri]),
    *_uri_rules(
        "model.configUri",
        "model.configUri",
        "has(self.model.configUri) && ({})",
        "self.model.configUri",
        lambda model: [] if model.config_uri is None else [model.config_uri],
    ),
    *_uri_rules(
        "model.components",
        "a uri in model.components",
        f"has(self.model.components) && self.model.components.exists(k, has({_COMPONENT}.uri) && ({{}}))",
        f"{_COMPONENT}.uri",
        lambda model: [each.uri for each in model.components.values() if each.uri is not None],
    ),
    Rule(
        Reason.INVALID_FIELD,
        "model.weightName",
        "has(self.model.weightName) && !has(self.model.configUri)",
        lambda spec, _: spec.model.weight_name is not None and spec.model.config_uri is None,
        "model.weightName picks a checkpoint in one file, which has no configs or tokenizers. Set "
        "model.configUri to a diffusers pipeline of its kind. For a file with only the transformer, use "
        "model.components.transformer.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "model.components",
        "has(self.model.components) && "
        f"self.model.components.exists(k, has({_COMPONENT}.weightName) && !has({_COMPONENT}.uri))",
        lambda spec, _: any(
            each.weight_name is not None and each.uri is None for each in spec.model.components.values()
        ),
        "an entry of model.components has a weightName and no uri. Set its uri to the repository or folder "
        "that holds the file.",
    ),
    *_uri_rules(
        "model.loraFolder",
        "model.loraFolder",
        "has(self.model.loraFolder) && ({})",
        "self.model.loraFolder",
        lambda model: [] if model.lora_folder is None else [model.lora_folder],
    ),
    *_uri_rules(
        "model.loras",
        "a uri in model.loras",
        "has(self.model.loras) && self.model.loras.exists(m, {})",
        "m.uri",
        lambda model: [lora.uri for lora in model.loras],
    ),
    Rule(
        Reason.INVALID_FIELD,
        "model.loras",
        "has(self.model.loras) && !self.model.loras.all(a, self.model.loras.exists_one(b, a.name == b.name))",
        lambda spec, _: len({lora.name for lora in spec.model.loras}) < len(spec.model.loras),
        "two of model.loras have the same name. Rename one.",
        # Comparing all pairs of 256 names takes the API server seconds, which each status update would pay.
        only_on_change_of="model",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "model.components",
        f"has(self.model.components) && !self.model.components.all(k, k.matches('^{_COMPONENT_NAME}$'))",
        lambda spec, _: not all(re.fullmatch(_COMPONENT_NAME, name) for name in spec.model.components),
        "a key of model.components is not 1 to 63 letters, digits and '_'. Use a name from the pipeline's "
        "model_index.json, such as text_encoder_2.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        _JOBS_URI,
        f"{has(_JOBS_URI)} && (!self.{_JOBS_URI}.matches(r'^({uri.JOB_STORE_FORM})$') || "
        f"self.{_JOBS_URI}.matches(r'{uri.CLAIM_TOO_LONG}|{uri.PARENT_SEGMENT}'))",
        lambda spec, _: not _is_job_store(spec.serving.job_store.uri),
        f"{_JOBS_URI} must be pvc://claim/path or s3://bucket/prefix, with no '..' segment.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        _JOBS_SECRET,
        f"{has(_JOBS_SECRET)} && has(self.model.credentialsSecretRef) && "
        f"self.{_JOBS_SECRET}.name != self.model.credentialsSecretRef.name",
        lambda spec, _: has_two_bucket_secrets(spec),
        f"{_JOBS_SECRET} and model.credentialsSecretRef name different Secrets, and a worker has only one "
        "set of variables. Name one Secret, whose user may read the model and write jobs.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "accelerator.linkRate",
        f"{has('accelerator.linkRate')} && {_TYPE} != 'emulated'",
        lambda spec, _: spec.accelerator.link_rate is not None and spec.accelerator.type != "emulated",
        "accelerator.linkRate sets the speed of an emulated link. Remove it, or use accelerator.type: "
        "emulated.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "accelerator.deviceMemory",
        f"{has('accelerator.deviceMemory')} && {_TYPE} != 'emulated'",
        lambda spec, _: spec.accelerator.device_memory is not None and spec.accelerator.type != "emulated",
        "accelerator.deviceMemory sets the size of an emulated device. To use less of a real one, set "
        "accelerator.memoryBudget.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "accelerator.memoryBudget",
        f"{has('accelerator.memoryBudget')} && {_TYPE} == 'cpu'",
        lambda spec, _: spec.accelerator.memory_budget is not None and spec.accelerator.type == "cpu",
        "accelerator.memoryBudget limits a device's memory, and cpu has none. Use resources.limits.memory.",
    ),
    Rule(
        Reason.INVALID_FIELD,
        "rollout.maxUnavailable",
        f"{_get('rollout.maxUnavailable', '1')} == 0 && {_get('rollout.maxSurge', '0')} == 0",
        lambda spec, _: (
            isinstance(spec, Spec) and not (spec.rollout.max_surge or spec.rollout.max_unavailable)
        ),
        "rollout.maxUnavailable and rollout.maxSurge are both 0, so no pod could be replaced. Raise one.",
    ),
    Rule(
        Reason.SCALE_TO_ZERO_NEEDS_GATEWAY,
        "autoscaling.minReplicas",
        f"{_MIN_REPLICAS} == 0 && !{_get('gateway.expose', 'false')}",
        lambda spec, _: (
            isinstance(spec, Spec) and _scaling(spec).min_replicas == 0 and not spec.gateway.expose
        ),
    ),
    Rule(
        Reason.INVALID_FIELD,
        "autoscaling.maxReplicas",
        f"{has('autoscaling.maxReplicas')} && self.autoscaling.maxReplicas < {_MIN_REPLICAS}",
        lambda spec, _: isinstance(spec, Spec) and _scaling(spec).most < _scaling(spec).min_replicas,
        "autoscaling.maxReplicas is below minReplicas. Raise it, or remove it.",
    ),
    _resources_rule(
        _MEMORY_LIMIT,
        f"{has(_MEMORY_LIMIT)} && {_amount(_MEMORY_LIMIT)}.isGreaterThan(quantity('0')) && "
        f"{_amount(_MEMORY_LIMIT)}.isLessThan(quantity('1Mi'))",
        lambda spec: resource_checks.is_tiny(spec.resources.limits.memory),
        f"{_MEMORY_LIMIT} is below 1Mi, so no container could start. {resource_checks.TOO_SMALL_HINT}",
    ),
    *map(_request_rule, resource_checks.RESOURCE_NAMES),
)
