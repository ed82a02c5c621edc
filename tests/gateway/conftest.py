from contextlib import AsyncExitStack

import pytest

from tests.gateway.harness import World


@pytest.fixture
async def world(tmp_path):
    async with AsyncExitStack() as stack:
        yield World(stack, tmp_path)


@pytest.fixture
async def gateway(world):
    """One gateway, at which the resource `toy` is exposed."""
    gateway = await world.gateway()
    world.apply()
    return gateway
