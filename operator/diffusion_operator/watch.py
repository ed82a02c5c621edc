"""kopf as the source of watch events, and nothing more: it writes to no object."""

import asyncio
import logging
from collections.abc import Callable, Sequence
from typing import Any

import kopf

from diffusion_api import names
from diffusion_operator.kube import load_configuration
from diffusion_operator.manifests.metadata import RESOURCE_LABEL
from diffusion_operator.objects import BUDGET, DEPLOYMENT, JOB, POD, RESOURCE, SERVICE, Key, Kind, Object

Notice = Callable[[Key, Kind, Object, bool], None]  # The resource concerned, what changed, and if it is gone.


async def watch(namespaces: Sequence[str], notice: Notice, stop: asyncio.Event) -> None:
    registry, settings = kopf.OperatorRegistry(), kopf.OperatorSettings()
    settings.scanning.disabled = True
    settings.posting.enabled = False
    settings.persistence.finalizer = f"{names.GROUP}/unused"  # kopf strips its configured one from objects.
    settings.watching.server_timeout = 300
    settings.watching.client_timeout = 330
    settings.watching.connect_timeout = settings.networking.connect_timeout = 10
    settings.watching.chunk_size = 250
    settings.networking.request_timeout = 30
    settings.queueing.idle_timeout = 0.5
    logging.getLogger("kopf.objects").setLevel(logging.WARNING)
    kopf.on.login(registry=registry)(_login)
    for kind in (RESOURCE, DEPLOYMENT, SERVICE, BUDGET, JOB, POD):
        group, _, version = kind.api_version.rpartition("/")
        kopf.on.event(group, version, kind.plural, id=kind.plural, registry=registry)(_handler(kind, notice))
        if kind is not RESOURCE:
            settings.watching.label_selectors[group, version, kind.plural] = RESOURCE_LABEL
    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )


def _handler(kind: Kind, notice: Notice) -> Any:
    async def handle(event: Any, meta: kopf.Meta, **_: Any) -> None:
        if name := meta["name"] if kind is RESOURCE else meta.labels.get(RESOURCE_LABEL):
            notice(Key(meta["namespace"], name), kind, event["object"], event["type"] == "DELETED")

    return handle


async def _login(**_: Any) -> kopf.ConnectionInfo:
    """The credentials of our own client, read afresh: kopf comes back here when its token has expired."""
    found = await load_configuration()
    header = await found.get_api_key_with_prefix("BearerToken") or ""
    return kopf.ConnectionInfo(
        server=found.host,
        ca_path=found.ssl_ca_cert,
        insecure=not found.verify_ssl,
        token=header.rpartition(" ")[2] or None,
        certificate_path=found.cert_file,
        private_key_path=found.key_file,
        proxy_url=found.proxy,
    )
