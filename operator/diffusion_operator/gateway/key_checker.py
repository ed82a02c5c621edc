"""The program of a key checker's pod, which answers the gateway's question as a worker would.

`deployment/resources/key_checker.py` says why there is such a pod.
"""

import asyncio
import os
import sys
from collections.abc import AsyncIterator

from aiohttp import web

from diffusion_api import logs, names
from diffusion_api.api_keys import ApiKeys
from diffusion_api.reasons import Failure


def create_app(keys: ApiKeys) -> web.Application:
    async def check(request: web.Request) -> web.Response:
        # A worker's server reads a header as Latin-1, which keeps its bytes.
        headers = {name.lower(): value for name, value in request.raw_headers}
        return web.Response(
            status=200 if keys.accepts(headers.get(b"authorization", b"").decode("latin-1")) else 401
        )

    async def following(app: web.Application) -> AsyncIterator[None]:
        task = asyncio.create_task(keys.follow())
        yield
        task.cancel()

    app = web.Application()
    app.add_routes([web.get("/v1/models", check)])
    app.cleanup_ctx.append(following)
    return app


if __name__ == "__main__":
    logs.configure("diffusion_operator", "info", "text")
    try:
        api_keys = ApiKeys.from_environment(os.environ, required=True)
    except Failure as failure:
        sys.exit(str(failure))
    assert api_keys
    web.run_app(create_app(api_keys), port=names.WORKER_PORT, access_log=None, print=None)
