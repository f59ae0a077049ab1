"""uvicorn, from the first request to the end of the last stream."""

import asyncio
import ctypes
import gc
import platform
import signal
import socket
from types import FrameType

import uvicorn
from starlette.types import ASGIApp

from blockdraft.console import note
from blockdraft.serve.listening import Address
from blockdraft.serve.scheduler import Scheduler

TRIM_TICKS = 50  # uvicorn ticks ten times a second
GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


class Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config, url: str, scheduler: Scheduler) -> None:
        super().__init__(config)
        self.url = url
        self.scheduler = scheduler

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        print(f"Serving at {self.url}/v1", flush=True)

    async def on_tick(self, counter: int) -> bool:
        """Whether to stop. Without its engine the process ends, so that it can be restarted."""
        if GLIBC is not None and counter % TRIM_TICKS == 0:
            # It keeps the gaps that tensors of many sizes leave, so the process would slowly grow.
            await asyncio.to_thread(GLIBC.malloc_trim, ctypes.c_size_t(0))
        return await super().on_tick(counter) or not self.scheduler.is_running

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        note("Finishing the open requests. A second Ctrl-C drops them.")
        await super().shutdown(sockets)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """uvicorn's own would raise the signal again afterwards, before anything is saved."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True


def run_until_stopped(
    app: ASGIApp, address: Address, scheduler: Scheduler, drain_seconds: int
) -> None:
    """Returns after SIGTERM or Ctrl-C, or if the engine fails, once the open requests are done."""
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http="h11",  # httptools, if installed, drops the body of a request that offers HTTP/2
        lifespan="off",
        ws="none",
        access_log=False,
        log_level="warning",
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=drain_seconds,
    )
    gc.freeze()  # a collection that walks all of torch and transformers would pause every stream
    Server(config, address.url, scheduler).run([address.hand_over()])
