"""The listener's entry point. It sets up the process, and starts and stops the app with the ASGI lifespan."""

import asyncio
import gc
import logging
import os
from collections.abc import Awaitable, Mapping
from pathlib import Path
from typing import Any

import grpc

from gateway.dispatch.triton_pool import TritonPool
from gateway.protocols.exchange import Receive, Send
from gateway.server.app import App
from gateway.server.logs import BackgroundStderr
from gateway.server.settings import FOLDER_VARIABLE, WorkerSettings


class WorkerApp:
    _asgi_single_callable = True  # Tells pyvoy that `__call__` takes all three arguments, although it is not async.
    _app: App

    def __call__(self, scope: Mapping[str, Any], receive: Receive, send: Send) -> Awaitable[None]:
        return self._run_lifespan(receive, send) if scope["type"] == "lifespan" else self._app(scope, receive, send)

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        await receive()
        logging.basicConfig(format="tritongate: %(message)s", handlers=[BackgroundStderr()])
        asyncio.get_running_loop().set_exception_handler(_handle_loop_error)
        folder = Path(os.environ[FOLDER_VARIABLE])
        settings = WorkerSettings.load(folder)
        pool = TritonPool(settings.triton, _credentials(settings), settings.max_body_bytes)
        self._app = App(settings, pool, folder)
        background = asyncio.create_task(self._app.run_background_tasks())
        await self._app.wait_for_catalog()
        # Requests in flight hold more objects than the default GC threshold, so the collector would keep scanning
        # them and free nothing.
        gc.freeze()
        gc.set_threshold(20_000)
        await send({"type": "lifespan.startup.complete"})
        await receive()
        background.cancel()
        await self._app.close()
        await pool.close()
        await send({"type": "lifespan.shutdown.complete"})


def _credentials(settings: WorkerSettings) -> Any:
    pems = (settings.triton_ca, settings.triton_key, settings.triton_cert)
    if not settings.triton_tls and not any(pems):
        return None
    return grpc.ssl_channel_credentials(*(pem.encode() if pem else None for pem in pems))


def _handle_loop_error(loop: asyncio.AbstractEventLoop, context: dict[str, Any]) -> None:
    # pyvoy and pyqwest complete a future even after it was cancelled, as by a deadline. That is harmless.
    is_theirs = "_pyvoy" in context["message"] or "of _asyncio.Future" in context["message"]
    if not (is_theirs and isinstance(context.get("exception"), asyncio.InvalidStateError)):
        loop.default_exception_handler(context)


app = WorkerApp()
