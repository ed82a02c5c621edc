"""The live config: the models that a worker serves, in a file that it rereads while it runs.

The operator writes it to a ConfigMap, which the kubelet mounts. So a worker needs no access to the API
server, and has no route that changes it. The file lists a lone resource, or each member of a pool.

A change to `LIVE_FIELDS` reaches a model that is loaded. Any other change loads the model again.
"""

import hashlib
import json
from typing import Any, Literal, Self

from pydantic import ValidationError

from diffusion_api import config, pins, pool
from diffusion_api.pins import Pins
from diffusion_api.reasons import Failure, Reason
from diffusion_api.record import Record
from diffusion_api.spec import Spec, WorkerSpec
from diffusion_api.validation import validate_spec

LIVE_FIELDS = {"model": ("loras", "loraFolder"), "serving": ("defaults", "limits")}


class ModelEntry(Record):
    """One model of a worker. Its spec stays plain data, so that one that cannot be read fails alone."""

    name: str
    fields: dict[str, Any]  # Its spec, as in the worker config.
    commit: str | None = None  # That of model.uri.
    pins: Pins = ()

    @classmethod
    def of(cls, name: str, spec: WorkerSpec, commit: str | None = None, pins: Pins = ()) -> Self:
        """A member's entry has only its own fields, so a change to the pool leaves its old pods alone."""
        if isinstance(spec, Spec) and spec.pool:
            spec = pool.placed(spec)
        return cls(name=name, fields=config.fields_of(spec), commit=commit, pins=pins)

    @property
    def digest(self) -> str:
        """A worker reports this once it serves the entry."""
        text = json.dumps([self.name, self.fields, self.commit, self.pins], sort_keys=True)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    def spec(self) -> WorkerSpec:
        return validate_spec(self.fields, WorkerSpec).require()

    def loads_like(self, other: "ModelEntry") -> bool:
        """Whether the two differ only in their live fields."""
        return self._without_live_fields() == other._without_live_fields()

    def _without_live_fields(self) -> dict[str, Any]:
        spec = self.spec()
        pinned = spec.model_copy(update={"model": pins.apply(spec.model, self.commit, self.pins)})
        fields = config.fields_of(pinned)
        for section, live in LIVE_FIELDS.items():
            fields[section] = {key: each for key, each in fields.get(section, {}).items() if key not in live}
        return fields | {"links": pins.of_links(self.pins)}


class LiveConfig(Record):
    """The whole file."""

    version: Literal[1] = 1
    models: tuple[ModelEntry, ...] = ()

    def encode(self) -> str:
        return json.dumps(self.model_dump(mode="json"), sort_keys=True, separators=(",", ":"))

    @classmethod
    def decode(cls, text: str | bytes) -> Self:
        try:
            return cls.model_validate_json(text)
        except ValidationError as error:
            message = f"The live config is malformed: {error.errors()[0]['msg']}."
            raise Failure(Reason.CONFIG_UNREADABLE, message) from error
