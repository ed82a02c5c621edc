from contextlib import AsyncExitStack

import pytest

from tests.gateway.harness import World


@pytest.fixture
async def world(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "diffusion_api.load.WAIT_SECONDS", 0.5
    )  # A worker's shutdown waits for such a request.
    async with AsyncExitStack() as stack:
        yield World(stack, tmp_path)


@pytest.fixture
async def gateway(world):
    """One gateway, at which the resource `toy` is exposed."""
    gateway = await world.gateway()
    world.apply()
    return gateway
