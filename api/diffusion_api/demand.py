"""How the gateways tell the operator of their requests.

Each gateway keeps one key of a ConfigMap in the operator's namespace up to date, and the operator reads them
all. The gateway thus needs no right to change a resource, and works from outside the cluster too.
"""

from collections.abc import Mapping

from pydantic import ValidationError

from diffusion_api.record import Count, Record

RENEW_SECONDS = 15
_VALID_SECONDS = 60  # Well above the renewals, so that the clocks of two nodes need not agree closely.


class Demand(Record):
    """One gateway's requests that wait or run, by NAMESPACE/NAME. Only autoscaled resources are in it."""

    time: float  # When it was written, in seconds since the epoch.
    requests: dict[str, Count]


def current(data: Mapping[str, str], now: float) -> dict[str, Demand]:
    """The entries of the ConfigMap's data whose gateways are alive."""
    found = {}
    for gateway, text in data.items():
        try:
            entry = Demand.model_validate_json(text)
        except ValidationError:
            continue
        if abs(now - entry.time) < _VALID_SECONDS:
            found[gateway] = entry
    return found
