"""Model URIs. Their text is literal: nothing is percent-decoded."""

import re
from dataclasses import dataclass

from diffusion_api.fields import SUBDOMAIN

# These patterns also run in the API server, so they keep to what Python and RE2 read alike.
_HUB_NAME = "[A-Za-z0-9_][-A-Za-z0-9_.]*"
_PATH = r"/[^\x00-\x1f\x7f]*"
FORM = f"hf://{_HUB_NAME}(/{_HUB_NAME})?(@[A-Za-z0-9_][-A-Za-z0-9_./]*)?|pvc://{SUBDOMAIN}({_PATH})?|file://{_PATH}"
PARENT_SEGMENT = "/[.][.](/|$)"
CLAIM_TOO_LONG = "^pvc://[^/]{254}"


@dataclass(frozen=True)
class HubModel:
    repo: str
    revision: str | None


@dataclass(frozen=True)
class ClaimModel:
    claim: str
    path: str


@dataclass(frozen=True)
class LocalModel:
    path: str


def is_well_formed(uri: str) -> bool:
    return bool(re.fullmatch(FORM, uri)) and not re.search(CLAIM_TOO_LONG, uri)


def climbs(uri: str) -> bool:
    return ".." in uri.split("/")[1:]


def parse(uri: str) -> HubModel | ClaimModel | LocalModel:
    """Split a URI that passed validation."""
    scheme, _, rest = uri.partition("://")
    if scheme == "hf":
        repo, _, revision = rest.partition("@")
        return HubModel(repo, revision or None)
    if scheme == "pvc":
        claim, _, path = rest.partition("/")
        return ClaimModel(claim, path.strip("/"))
    return LocalModel(rest)
