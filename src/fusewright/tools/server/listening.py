"""Runs the application under uvicorn, until a signal comes or the engine breaks."""

from __future__ import annotations

import gc
import os
import signal
import socket
import sys
from types import FrameType

import uvicorn

from fusewright.errors import DeviceError
from fusewright.llm.generator import Generator
from fusewright.tools.server import addresses
from fusewright.tools.server.app import application
from fusewright.tools.server.driver import BatchDriver
from fusewright.tools.server.settings import ServerSettings

_KEEP_ALIVE_SECONDS = 75  # longer than clients and proxies keep theirs, so that they close first
_YOUNG_OBJECTS = 2_000  # compiling had many, and their garbage would look like a leak
_SWITCH_SECONDS = 0.0005  # the longest that a busy thread keeps the one that steps from the GIL


def run(generator: Generator, settings: ServerSettings, listener: socket.socket) -> None:
    """For the main thread of a process that does nothing else."""
    driver = BatchDriver(generator, settings.max_queue)
    server = DrainingServer(driver, settings)
    gc.collect()
    gc.freeze()  # a search through the plans would stall every stream
    gc.set_threshold(_YOUNG_OBJECTS)
    sys.setswitchinterval(_SWITCH_SECONDS)
    for each in (signal.SIGINT, signal.SIGTERM):
        signal.signal(each, server.handle_exit)
    addresses.listen(listener)
    name, key = settings.names[0], "no" if settings.api_key is None else "an"
    url = addresses.url_of(listener)
    print(f"Serving {name!r} at {url}/v1 with {key} API key.", file=sys.stderr)
    try:
        server.run([listener])
    finally:
        driver.close()
    if error := driver.breakage:
        cause = error if isinstance(error, DeviceError) else type(error).__name__
        raise DeviceError(f"the engine has failed: {cause}")
    if server.interrupts:
        raise KeyboardInterrupt


class DrainingServer(uvicorn.Server):
    """A signal lets the replies that it has taken on finish. A second Ctrl-C cuts them short."""

    def __init__(self, driver: BatchDriver, settings: ServerSettings) -> None:
        config = uvicorn.Config(
            application(driver, settings),
            http="h11",  # whatever else is installed
            ws="none",
            lifespan="off",
            log_config=None,
            log_level="error",
            access_log=False,  # a URL may hold anything
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
        )
        super().__init__(config)
        self._driver, self.interrupts = driver, 0

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if sig == signal.SIGINT and self.should_exit:
            os._exit(128 + sig)
        self.interrupts += sig == signal.SIGINT
        self._driver.is_draining = self.should_exit = True

    async def on_tick(self, counter: int) -> bool:
        return await super().on_tick(counter) or self._driver.breakage is not None
