"""Checks `extra_params`: the further arguments that a request passes straight to the pipeline."""

import math
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any

from diffusion_api.record import clip
from diffusion_api.spec import Limits
from diffusion_api.validation import suggest
from diffusion_worker.request_error import refuse
from diffusion_worker.requests.capabilities import Parameter, Rule, matching_rules
from diffusion_worker.requests.checks import Parameters, check_limit

_TEXT = frozenset({"str", "list[str]"})
_NUMBERS = frozenset({"bool", "int", "float", "list[int]", "list[float]"})
_MAX_TOKENS = 2048
_MAX_TEXT = 32_000
_MAX_REPEATS = 64  # For an argument that says how often, or on how many copies, the pipeline does its work.
_MAX_OTHER = 2**16
_LAST_TIMESTEP = 1000  # A scheduler may look each timestep up in a table on the device.


def check_extra_param(name: str, value: Any, declared: Parameters, limits: Limits) -> Any:
    """Return the value if the pipeline takes it and it is within the limits. Otherwise raise a 400."""
    param = f"extra_params.{clip(name, 64)}"
    if name not in declared or not declared[name].extra_kinds:
        allowed = [other for other in declared if declared[other].extra_kinds]
        raise refuse(
            param, f"cannot be set. {suggest(name, allowed) if allowed else 'This pipeline has none.'}"
        )
    if value and (why := declared[name].refusal):
        raise refuse(param, why)
    return _checked(param, value, declared[name], limits)


def _checked(param: str, value: Any, parameter: Parameter, limits: Limits) -> Any:
    kinds = parameter.extra_kinds
    if not (matched := _kinds_of(value) & kinds):
        raise refuse(param, f"must be {' or '.join(sorted(kinds))}.")
    if isinstance(value, list) and len(value) > limits.max_steps:
        raise refuse(param, f"is longer than this deployment's limit of {limits.max_steps}.")
    if isinstance(value, list) and parameter.length not in (None, len(value)):
        raise refuse(param, f"must have {parameter.length} items.")
    items = value if isinstance(value, list) else [value]
    if matched & {"object", "list[object]"}:
        items = [_checked_object(param, item, parameter, limits) for item in items]
    elif matched & _TEXT:
        _check_text(param, "".join(items), parameter)
    else:
        _check_numbers(param, value, parameter, limits)
        if matched <= {"float", "list[float]"}:  # JavaScript writes 1.0 as 1, which some pipelines refuse.
            items = [float(item) for item in items]
    return items if isinstance(value, list) else items[0]


def _checked_object(param: str, value: Mapping[str, Any], parameter: Parameter, limits: Limits) -> Any:
    checked, fields = {}, parameter.fields
    for key, item in value.items():
        inner = f"{param}.{clip(key, 64)}"
        if fields and key not in fields:
            raise refuse(inner, f"cannot be set. {suggest(key, list(fields))}")
        checked[key] = _checked(inner, item, fields[key] if fields else _unknown_key(key, parameter), limits)
    return checked


def _unknown_key(key: str, holder: Parameter) -> Parameter:
    rules = matching_rules(key, holder.key_rules)
    kinds = frozenset({"str"}) if "text" in rules else _NUMBERS
    return Parameter(kinds, extra_kinds=kinds, rules=rules)


def _check_text(param: str, text: str, parameter: Parameter) -> None:
    if len(text) > _MAX_TEXT:
        raise refuse(param, f"is longer than this deployment's limit of {_MAX_TEXT}.")
    if re.search("[\ud800-\udfff]", text):
        raise refuse(param, "is not valid Unicode.")
    # In str.format, other fields could read attributes or pad to any length.
    if "template" in parameter.rules and _format_fields(text) != ["{}"]:
        raise refuse(param, "must have one {} for the prompt. Write any other brace twice.")


def _format_fields(text: str) -> list[str]:
    """Each {} of a format string, and each other brace that is not doubled."""
    return [token for token in re.findall("{{|}}|{}|[{}]", text) if token not in ("{{", "}}")]


def _check_numbers(param: str, value: Any, parameter: Parameter, limits: Limits) -> None:
    rules, numbers = parameter.rules, value if isinstance(value, list) else [value]
    if "positive" in rules and type(value) is int and value < 1:
        raise refuse(param, "must be at least 1.")
    if parameter.choices and not all(0 <= number < parameter.choices for number in numbers):
        raise refuse(param, f"must be from 0 to {parameter.choices - 1} for this model.")
    if "fraction" in rules and not all(0 <= number <= 1 for number in numbers):
        raise refuse(param, "must be from 0 to 1.")
    if "not_negative" in rules and min(numbers) < 0:
        raise refuse(param, "must not be negative.")
    if "falling" in rules and any(first < second for first, second in pairwise(numbers)):
        raise refuse(param, "must fall, from the most noise to the least.")
    if "timestep" in rules:
        check_limit(param, max(map(abs, numbers)), _LAST_TIMESTEP)
        return
    own_tokens = parameter.default if "int" in parameter.kinds and "tokens" in rules else None
    ceilings: Mapping[Rule, int] = {
        "steps": limits.max_steps,
        "frames": limits.max_frames,
        "repeats": _MAX_REPEATS,
        "pixels": limits.max_pixels,
        "side": math.isqrt(limits.max_pixels),
        "tokens": max(_MAX_TOKENS, own_tokens or 0),
        "images": limits.max_images,
    }
    limit = min((ceilings[unit] for unit in rules if unit in ceilings), default=_MAX_OTHER)
    check_limit(param, max(map(abs, numbers)), limit)


def _kinds_of(value: Any) -> set[str]:
    """The types that a JSON value can pass as, named as in `Parameter.kinds`."""
    if value == []:
        return {"list[str]"}
    if isinstance(value, list):
        item_kinds = [set() if isinstance(item, list) else _kinds_of(item) for item in value]
        return {f"list[{kind}]" for kind in set.intersection(*item_kinds)}
    if isinstance(value, dict):
        return {"object"}
    if isinstance(value, float):
        return {"float"} if math.isfinite(value) else set()
    return {"int", "float"} if type(value) is int else {type(value).__name__}
