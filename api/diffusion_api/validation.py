"""Validates a spec offline, with the same result as the API server.

The result is every error with its field or, for a valid spec, its policy and any warnings.
"""

import difflib
import re
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from pydantic import BaseModel, ValidationError

from diffusion_api import misplaced, pool, resource_checks, rules, uri
from diffusion_api.policy import Policy, resolve
from diffusion_api.pool import PoolPodSpec, PoolSpec
from diffusion_api.pool_rules import MEMBER_RULES, POOL_RULES
from diffusion_api.reasons import Failure, Reason
from diffusion_api.record import clip
from diffusion_api.spec import ACCELERATORS, Model, Spec, WorkerSpec

FieldPath = tuple[str | int, ...]
S = TypeVar("S", bound=WorkerSpec, covariant=True)
_FILE_SUFFIXES = (".safetensors", ".gguf", ".ckpt")
# The cache backends that read each field of cache.options.
_READ_BY = {
    "threshold": ("first_block", "mag_cache", "cache_dit"),
    "magRatios": ("mag_cache",),
    "retentionRatio": ("mag_cache",),
    "maxSkipSteps": ("mag_cache", "cache_dit"),
    "warmupSteps": ("cache_dit",),
    "computeBlocks": ("cache_dit",),
}


@dataclass(frozen=True)
class FieldError:
    """An error or a warning about one field. The message begins with the reason code."""

    reason: Reason
    message: str
    path: FieldPath = ()

    @classmethod
    def at(cls, path: FieldPath, text: str, reason: Reason = Reason.INVALID_FIELD) -> "FieldError":
        dotted = "".join(f"[{part}]" if isinstance(part, int) else f".{clip(part, 64)}" for part in path)
        return cls(reason, f"{reason}: {dotted[1:]} {text}", path)


@dataclass(frozen=True)
class ValidationResult(Generic[S]):
    """The result of validating a spec. `spec` and `policy` are set exactly when there are no errors."""

    errors: tuple[FieldError, ...] = ()
    warnings: tuple[FieldError, ...] = ()
    spec: S | None = None
    policy: Policy | None = None

    def require(self) -> S:
        """Return the spec, or raise its `failure`."""
        if self.spec is None:
            raise self.failure()
        return self.spec

    def failure(self) -> Failure:
        """For an invalid spec: a Failure that lists every error under the first one's reason."""
        reason, text = self.errors[0].reason, " ".join(problem.message for problem in self.errors)
        return Failure(reason, text.removeprefix(f"{reason}: "))


def validate_spec(raw: object, schema: type[S]) -> ValidationResult[S]:
    """Validate a resource's `spec`. As in the API server, the rules run only if the schema is satisfied."""
    try:
        spec = schema.model_validate(raw)
    except ValidationError as error:
        return ValidationResult(tuple(_explain(schema, detail) for detail in error.errors()))
    if problems := _broken((*MEMBER_RULES, *rules.RULES), spec):
        return ValidationResult(problems)
    policy = resolve(pool.placed(spec) if isinstance(spec, Spec) and spec.pool else spec)
    return ValidationResult(
        (), (*_warnings(spec, policy), *_resource_warnings(spec), *_scaling_warnings(spec)), spec, policy
    )


def validate_resource(name: str, raw: object) -> ValidationResult[Spec]:
    """Validate a resource's name and spec."""
    return _with_name(name, validate_spec(raw, Spec))


def validate_pool_spec(raw: object) -> ValidationResult[PoolPodSpec]:
    """Validate a pool's `spec`. The result holds the settings of its pods, whose `of_pool` is that spec."""
    try:
        pods = pool.pod_spec(PoolSpec.model_validate(raw))
    except ValidationError as error:
        return ValidationResult(tuple(_explain(PoolSpec, detail) for detail in error.errors()))
    if problems := _broken(POOL_RULES, pods):
        return ValidationResult(problems)
    warnings = (*_pool_warnings(pods.of_pool), *_resource_warnings(pods), *_scaling_warnings(pods))
    return ValidationResult((), warnings, pods, resolve(pods))


def validate_pool(name: str, raw: object) -> ValidationResult[PoolPodSpec]:
    """Validate a pool's name and spec."""
    return _with_name(name, validate_pool_spec(raw))


def validate_membership(owner: PoolSpec, member: Spec) -> ValidationResult[Spec]:
    """Check a valid member against its pool, which the API server cannot do. It gives the `member_spec`."""
    if missing := pool.missing_claims(owner, member):
        reason = Reason.CLAIM_NOT_IN_POOL
        text = f"reads the PVC {', '.join(missing)}, which is not in its pool's claimNames. {reason.hint}"
        return ValidationResult((FieldError.at(("spec", "model"), text, reason),))
    spec = pool.member_spec(owner, member)
    return ValidationResult(spec=spec, policy=resolve(spec))


def _broken(checked: Iterable[rules.Rule], spec: WorkerSpec) -> tuple[FieldError, ...]:
    policy = resolve(spec)
    return tuple(
        FieldError(rule.reason, rule.message, ("spec", *filter(None, rule.field.split("."))))
        for rule in checked
        if rule.broken(spec, policy)
    )


def _with_name(name: str, result: ValidationResult[S]) -> ValidationResult[S]:
    if re.fullmatch(rules.NAME_PATTERN, name):
        return result
    problem = FieldError(Reason.INVALID_NAME, rules.NAME_MESSAGE, ("metadata", "name"))
    return ValidationResult((problem, *result.errors))


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that suggests the choice nearest to an unknown word, or else lists all choices."""

    def folded(text: str) -> str:
        return re.sub("[-_ ]", "", text[:64].lower())

    by_fold = {folded(choice): choice for choice in choices}
    if near := difflib.get_close_matches(folded(str(word)), by_fold, n=1, cutoff=0.7):
        return f"Did you mean '{by_fold[near[0]]}'?"
    return f"Use one of: {', '.join(by_fold.values())}."


def _explain(schema: type[BaseModel], detail: Mapping[str, Any]) -> FieldError:
    """Reword one pydantic error for a user."""
    where, given = detail["loc"], clip(repr(detail["input"]), 60)
    match detail["type"]:
        case "extra_forbidden":
            known = misplaced.pool_advice(where) if schema is PoolSpec else misplaced.advice(where)
            advice = known or suggest(where[-1], _fields_at(schema, where[:-1]))
            text = f"is not a field. {advice}"
        case "literal_error":
            choices = re.findall("'([^']*)'", detail["ctx"]["expected"])
            text = f"cannot be {given}. {suggest(detail['input'], choices)}"
        case "missing":
            text = "is required. Add it."
        case "model_type" | "dict_type":
            text = f"must be a mapping of fields, not {given}."
        case "value_error":
            text = f"is {given}, but {detail['ctx']['error']}."
        case _:
            text = f"is {given}, but {re.sub('^[A-Za-z]+ should', 'must', detail['msg'])}."
    return FieldError.at(("spec", *where), text)


def _fields_at(schema: type[BaseModel], path: FieldPath) -> list[str]:
    """The names of the fields that are allowed at `path`."""
    fields = {field.alias or name: field for name, field in schema.model_fields.items()}
    if not path:
        return list(fields)
    annotation = fields[str(path[0])].annotation
    members = (annotation, *typing.get_args(annotation))
    section = next(m for m in members if isinstance(m, type) and issubclass(m, BaseModel))
    return _fields_at(section, path[2:] if typing.get_origin(annotation) in (list, dict) else path[1:])


def _resource_warnings(spec: WorkerSpec) -> Iterator[FieldError]:
    """Warnings about amounts that look wrong, but with which a pod may still run."""
    if not isinstance(spec, Spec):
        return

    def suspicious(side: str, name: str, text: str) -> FieldError:
        return FieldError.at(("spec", "resources", side, name), text, Reason.SUSPICIOUS_RESOURCES)

    if spec.resources.auto and not spec.rollout.preflight:
        text = "has no effect with rollout.preflight: false, since the preflight plans the sizes."
        yield FieldError.at(("spec", "resources", "auto"), text, Reason.OPTION_HAS_NO_EFFECT)
    for side, amounts in spec.resources.amounts().items():
        for name, amount in amounts.items():
            if name != "cpu" and resource_checks.is_tiny(amount):
                yield suspicious(
                    side, name, f"is {amount}, which is below 1Mi. {resource_checks.TOO_SMALL_HINT}"
                )
    for name in resource_checks.RESOURCE_NAMES:
        if resource_checks.exceeds_limit(spec.resources, name):
            text = (
                "is above its limit. Kubernetes refuses the pod unless podTemplate replaces one of the two."
            )
            yield suspicious("requests", name, text)


def _scaling_warnings(spec: WorkerSpec) -> Iterator[FieldError]:
    if not isinstance(spec, Spec):
        return
    if spec.autoscaling and spec.replicas != 1:  # The API server fills in 1.
        text = "has no effect with autoscaling. Remove it, and any HPA or ScaledObject that sets it."
        yield FieldError.at(("spec", "replicas"), text, Reason.OPTION_HAS_NO_EFFECT)
    if "queue_size" in spec.gateway.model_fields_set and not spec.gateway.expose:
        text = "has no effect without gateway.expose: true."
        yield FieldError.at(("spec", "gateway", "queueSize"), text, Reason.OPTION_HAS_NO_EFFECT)


def _pool_warnings(spec: PoolSpec) -> Iterator[FieldError]:
    jobs = spec.serving.job_store
    if spec.cache_max_size is not None and not spec.cache_claim_name:
        text = "has no effect unless downloads are kept in cacheClaimName."
        yield FieldError.at(("spec", "cacheMaxSize"), text, Reason.OPTION_HAS_NO_EFFECT)
    if jobs.credentials_secret_ref and not (jobs.uri or "").startswith("s3://"):
        path = ("spec", "serving", "jobStore", "credentialsSecretRef")
        text = "has no effect unless serving.jobStore.uri is s3://."
        yield FieldError.at(path, text, Reason.OPTION_HAS_NO_EFFECT)


def _unused_model_fields(model: Model, caches_its_start: bool) -> Iterator[tuple[str, str]]:
    """The fields of `model` that its sources give no use to, each with the reason."""
    uris = [uri.parse(text) for text in model.uris]
    downloads = model.asks_for_modular or any(each.is_downloaded for each in uris)
    uses_the_hub = model.asks_for_modular or any(isinstance(each, uri.HubModel) for each in uris)
    links = "a modular pipeline's index names a repository"
    if model.token_secret_ref and not uses_the_hub:
        yield "tokenSecretRef", f"unless a uri is hf://, or {links}."
    if model.credentials_secret_ref and not any(isinstance(each, uri.BucketModel) for each in uris):
        yield "credentialsSecretRef", "unless a uri names a bucket. For the Hub, use model.tokenSecretRef."
    if model.cache_claim_name and not (downloads or caches_its_start):
        uses = "offload.mode: auto, accelerator.memoryBudget or compile"
        yield "cacheClaimName", f"unless a uri is hf:// or names a bucket, {links}, or the spec has {uses}."
    if model.cache_max_size is not None and not (downloads and model.cache_claim_name):
        yield "cacheMaxSize", "unless downloads are kept in model.cacheClaimName."
    if model.variant and model.config_uri and not any(each.uri for each in model.components.values()):
        yield "variant", "on a checkpoint in one file."
    if model.scheduler and not (model.scheduler.class_name or model.scheduler.config):
        yield "scheduler", "without className or config."
    picks = [
        ("weightName", model.uri, model.weight_name),
        *((f"components.{name}.weightName", c.uri, c.weight_name) for name, c in model.components.items()),
        *(("loras", lora.uri, lora.weight_name) for lora in model.loras),
    ]
    for path, text, weight_name in picks:
        if weight_name and text and text.endswith(_FILE_SUFFIXES) and not text.startswith("hf://"):
            yield path, f"on which file is read: {text} names one itself. Remove weightName."


def _warnings(spec: WorkerSpec, policy: Policy) -> Iterator[FieldError]:
    """Warnings about options that are valid but have no effect."""

    def no_effect(path: str, why: str) -> FieldError:
        return FieldError.at(("spec", *path.split(".")), f"has no effect {why}", Reason.OPTION_HAS_NO_EFFECT)

    alone = "with parallel.dataParallelSize and contextParallelSize both at 1"
    if spec.parallel.layout.weight_group_size == 1:
        for name in policy.allgather:
            compact = f"offload.layerOptions.{name}.weightTransfer"
            path = compact if spec.offload else "legacyOffload.dloUseAllgather"
            yield no_effect(path, f"{alone}, since no other rank has a share to gather.")
    for option in rules.changed_legacy_options(spec):
        if policy.strategy == "none":
            yield no_effect(f"legacyOffload.{option}", "without an offload strategy.")
        elif option.startswith("dlo") and policy.strategy != "distributed_layer_wise":
            yield no_effect(f"legacyOffload.{option}", "without enableDistributedLayerwiseOffload.")
        elif option == "dloHostRegistrationLimitGib" and not policy.pin_memory:
            yield no_effect(f"legacyOffload.{option}", "with pinCpuMemory: false.")
    if spec.parallel.use_hsdp and not spec.parallel.sharded:
        yield no_effect("parallel.useHsdp", f"on memory {alone}, since one rank holds every shard.")
    on_demand = any(override.on_demand for override in spec.model.components.values())
    if spec.host_store and policy.strategy == "none" and not on_demand:
        yield no_effect("hostStore", "without an offload strategy.")
    for option in spec.cache.options.model_dump(exclude_none=True):
        if spec.cache.backend not in _READ_BY[option]:
            yield no_effect(
                f"cache.options.{option}", f"unless cache.backend is {' or '.join(_READ_BY[option])}."
            )
    jobs = spec.serving.job_store
    jobs_in_bucket = (jobs.uri or "").startswith("s3://")
    for path, why in _unused_model_fields(spec.model, spec.caches_its_start):
        if not (path == "credentialsSecretRef" and jobs_in_bucket):
            yield no_effect(f"model.{path}", why)
    if jobs.credentials_secret_ref and not jobs_in_bucket:
        yield no_effect("serving.jobStore.credentialsSecretRef", "unless serving.jobStore.uri is s3://.")
    for component, override in spec.model.components.items():
        if override.blocks and (override.on_demand or policy.strategy in ("none", "model_level")):
            yield no_effect(
                f"model.components.{component}.blocks", "unless the component's layers are streamed."
            )
    if spec.accelerator.type not in ACCELERATORS and not spec.accelerator.resource_name:
        advice = suggest(spec.accelerator.type, ACCELERATORS)
        yield no_effect(
            "accelerator.type",
            f"on scheduling: it is not built in, so pods get no device without resourceName. {advice}",
        )
