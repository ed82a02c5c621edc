"""Pins: the Hub commits of a model's LoRAs, components and configUri, which all its workers must share.

The preflight reports them, and the operator passes them to the workers. They are a list in the order of
`movable`, in which an empty entry leaves its URI as it is. The commit of model.uri is passed by itself.

A *link* is a repository that a modular pipeline's index names. The spec does not list those, so their pins
come last, each as URI=COMMIT.
"""

import re
from collections.abc import Mapping, Sequence

from diffusion_api import uri
from diffusion_api.reasons import Failure, Reason
from diffusion_api.spec import Model

Pins = tuple[str, ...]
# A Job reports through a termination message of 4 KB. With more URIs, the operator runs several in a row.
PER_REPORT = 64
MAX_LINK_LENGTH = 253  # Of its URI, which is a name in a report.


def movable(model: Model) -> list[str]:
    """The URIs beside model.uri that name a branch or a tag, each once."""
    return sorted({text for text in model.fixed_uris[1:] if uri.parse(text).revision_can_move})


def listed(pins: Sequence[str]) -> Pins:
    """The pins of the spec's own URIs."""
    return tuple(pin for pin in pins if "=" not in pin)


def by_uri(model: Model, pins: Sequence[str]) -> dict[str, str]:
    return dict(zip(movable(model), listed(pins), strict=False))


def of_links(pins: Sequence[str]) -> dict[str, str]:
    """The commit of each link, by its URI."""
    return {text: commit for text, sign, commit in (pin.partition("=") for pin in pins) if sign}


def for_links(links: Mapping[str, str]) -> Pins:
    """They come from a report and become arguments of the workers, so any that is malformed is dropped."""
    found = (f"{text}={commit}" for text, commit in sorted(links.items()))
    return tuple(pin for pin in found if re.fullmatch(f"hf://{uri.HubModel.pattern}=[0-9a-f]{{40}}", pin))


def links_only(pins: Sequence[str]) -> Pins:
    return for_links(of_links(pins))


def of_model(model: Model, commits: Mapping[str, str], links: Mapping[str, str]) -> Pins:
    """The pins that give the model's URIs and links these commits."""
    own = tuple(commits.get(text, "") for text in movable(model))
    return (own if any(own) else ()) + for_links(links)


def encode(pins: Sequence[str]) -> str:
    return ",".join(pins)


def decode(text: str | None) -> Pins:
    return tuple(text.split(",")) if text else ()


def apply(model: Model, commit: str | None, pins: Sequence[str] = ()) -> Model:
    """The model with model.uri at `commit`, and its other URIs at their pins, as far as those reach."""
    uris, pins = movable(model), listed(pins)
    if len(pins) > len(uris):
        message = f"--pins has {len(pins)} commits, and the spec has {len(uris)} URIs for them."
        raise Failure(Reason.CONFIG_UNREADABLE, message)
    resolved: dict[str | None, str] = {
        text: uri.parse(text).at(pin) or text for text, pin in zip(uris, pins, strict=False) if pin
    }
    changes = {
        "uri": (commit and uri.parse(model.uri).at(commit)) or model.uri,
        "config_uri": resolved.get(model.config_uri, model.config_uri),
        "loras": [lora.model_copy(update={"uri": resolved.get(lora.uri, lora.uri)}) for lora in model.loras],
        "components": {
            name: override.model_copy(update={"uri": resolved.get(override.uri, override.uri)})
            for name, override in model.components.items()
        },
    }
    return model.model_copy(update=changes)
