"""The thread that steps the engines in turn, so that the event loop never waits for a step."""

import asyncio
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from foveal._engine import SharedEngine
from foveal._native import Finish, Generation, Load, Progress
from foveal._server.log import logger

News: TypeAlias = list[Progress] | Exception


@dataclass(eq=False)
class Order:
    engine: SharedEngine
    generation: Callable[[], Generation]
    """Called in the engine's thread, since it copies the prompt."""
    deliver: Callable[[News], None]
    """Called in the event loop, after each step that has news."""
    is_cancelled: bool = False


class Worker:
    def __init__(self) -> None:
        self._engines: list[SharedEngine] = []
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._orders: dict[Order, int] = {}  # and their tickets
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.loads: list[Load] = []
        self.failure: Exception | None = None
        """Of the latest step."""

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

    def add(self, engine: SharedEngine) -> None:
        self._commands.put(partial(self._engines.append, engine))

    async def unload(self, engine: SharedEngine) -> None:
        """One that has no orders left."""
        is_done = asyncio.Event()

        def command() -> None:
            self._engines.remove(engine)
            engine.unload()
            self._loop.call_soon_threadsafe(is_done.set)

        self._commands.put(command)
        await is_done.wait()

    def submit(self, order: Order) -> None:
        self._commands.put(partial(self._submit, order))

    def cancel(self, order: Order) -> None:
        """Nothing more is delivered, even from a step that has already run."""
        order.is_cancelled = True
        self._commands.put(partial(self._forget, order))

    def _run(self) -> None:
        while True:
            while not self._orders or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                command()
                if self._commands.empty():
                    self._observe()
            for engine in dict.fromkeys(order.engine for order in self._orders):
                news = self._step(engine)
                self._observe()
                self._loop.call_soon_threadsafe(_deliver, news)

    def _observe(self) -> None:
        self.loads = [engine.load() for engine in self._engines]

    def _step(self, engine: SharedEngine) -> list[tuple[Order, News]]:
        news: list[tuple[Order, News]] = []
        try:
            engine.step()
            self.failure = None
        except Exception as error:  # as when a device is lost
            logger.exception("a step failed")
            self.failure = error
        for order, ticket in [each for each in self._orders.items() if each[0].engine is engine]:
            inbox = engine.receive(ticket, wait=False)
            if self.failure or inbox:
                news.append((order, self.failure or inbox))
            if self.failure or (inbox and inbox[-1].finish != Finish.NONE):
                self._forget(order)
        return news

    def _submit(self, order: Order) -> None:
        try:
            self._orders[order] = order.engine.submit(order.generation())
        except MemoryError as error:
            news: list[tuple[Order, News]] = [(order, error)]
            self._loop.call_soon_threadsafe(_deliver, news)

    def _forget(self, order: Order) -> None:
        if order in self._orders:
            order.engine.close(self._orders.pop(order))


def _deliver(news: list[tuple[Order, News]]) -> None:
    for order, own in news:
        if not order.is_cancelled:
            order.deliver(own)
