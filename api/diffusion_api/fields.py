"""The base class and field types of the spec.

Each accepts exactly what the API server accepts under its schema, so offline validation agrees with a
cluster.
"""

import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, WithJsonSchema, model_validator
from pydantic.alias_generators import to_camel

LABEL = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
SUBDOMAIN = f"{LABEL}([.]{LABEL})*"
QUALIFIED = "[A-Za-z0-9]([-A-Za-z0-9_.]*[A-Za-z0-9])?"

_UNITS = {"": Decimal(1), "m": Decimal("0.001")}
_UNITS |= {unit: Decimal(1000**power) for power, unit in enumerate("kMGTP", 1)}
_UNITS |= {f"{unit}i": Decimal(1024**power) for power, unit in enumerate("KMGTP", 1)}
_QUANTITY = "([0-9]{1,18}([.][0-9]{1,9})?)(m|k|M|G|T|P|Ki|Mi|Gi|Ti|Pi)?"
_LARGEST = 2**53 - 1


class Section(BaseModel):
    """The base class of every part of the spec: camelCase, immutable, no unknown fields, no coercion."""

    model_config = ConfigDict(
        alias_generator=to_camel, serialize_by_alias=True, extra="forbid", frozen=True, strict=True
    )

    @model_validator(mode="before")
    @classmethod
    def _as_stored(cls, data: Any) -> Any:
        return as_stored(data)


def as_stored(value: Any) -> Any:
    """A value as the API server would store it: null fields are dropped, and 2.0 becomes 2."""
    if isinstance(value, dict):
        return {key: as_stored(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [as_stored(item) for item in value]
    if isinstance(value, float) and value.is_integer():
        return int(value)
    return value


def quantity(value: int | str) -> Decimal:
    """The number that a Kubernetes quantity such as 16Gi or 500m stands for."""
    match = re.fullmatch(_QUANTITY, str(value))
    if not match:
        raise ValueError('must be a whole number, or a quantity in a string such as 16Gi, 500m or "0.5"')
    return Decimal(match[1]) * _UNITS[match[3] or ""]


def _check_quantity(value: Any) -> int | str:
    checked: int | str = value if type(value) in (int, str) else ""
    quantity(checked)
    if isinstance(checked, int) and checked > _LARGEST:
        raise ValueError(f"must be at most {_LARGEST}")
    return checked


Quantity = Annotated[
    int | str,
    PlainValidator(_check_quantity, json_schema_input_type=int | str),
    WithJsonSchema(
        {
            "x-kubernetes-int-or-string": True,
            "pattern": f"^{_QUANTITY}$",
            "maxLength": 32,
            "minimum": 0,
            "maximum": _LARGEST,
        }
    ),
]
ObjectName = Annotated[str, Field(max_length=253, pattern=f"^{SUBDOMAIN}$")]


def as_quantity(size: int) -> str:
    """A byte count as a readable quantity such as 512Mi, rounded up."""
    unit = next((unit for unit in ("Gi", "Mi") if size >= 64 * _UNITS[unit]), "Ki")
    return f"{-(-size // int(_UNITS[unit]))}{unit}"


def as_size(count: int) -> str:
    """A byte count for people to read, such as 22.1 GiB."""
    for unit, step in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= step:
            return f"{count / step:.1f} {unit}"
    return f"{count} B"
