"""The thread that steps the engine, so that the event loop never waits for a step."""

import asyncio
import queue
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import TypeAlias

from foveal._engine import SharedEngine
from foveal._native import Finish, Generation, Progress
from foveal._server.log import logger

News: TypeAlias = list[Progress] | Exception


@dataclass(eq=False)
class Order:
    generation: Callable[[], Generation]
    """Called in the engine's thread, since it copies the prompt."""
    deliver: Callable[[News], None]
    """Called in the event loop, after each step that has news."""
    ticket: int | None = None
    is_cancelled: bool = False


class Worker:
    def __init__(self, engine: SharedEngine) -> None:
        self._engine = engine
        self._commands: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._orders: dict[int, Order] = {}
        self._thread = threading.Thread(target=self._run, name="engine", daemon=True)
        self.load = engine.load()
        self.failure: Exception | None = None
        """Of the latest step."""

    def start(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._thread.start()

    def stop(self) -> None:
        self._commands.put(None)
        self._thread.join()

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
                    self.load = self._engine.load()
            news = self._step()
            self.load = self._engine.load()
            self._loop.call_soon_threadsafe(_deliver, news)

    def _step(self) -> list[tuple[Order, News]]:
        news: list[tuple[Order, News]] = []
        try:
            self._engine.step()
            self.failure = None
        except Exception as error:  # as when a device is lost
            logger.exception("a step failed")
            self.failure = error
        for ticket, order in list(self._orders.items()):
            inbox = self._engine.receive(ticket, wait=False)
            if self.failure or inbox:
                news.append((order, self.failure or inbox))
            if self.failure or (inbox and inbox[-1].finish != Finish.NONE):
                self._forget(order)
        return news

    def _submit(self, order: Order) -> None:
        try:
            order.ticket = ticket = self._engine.submit(order.generation())
        except MemoryError as error:
            news: list[tuple[Order, News]] = [(order, error)]
            self._loop.call_soon_threadsafe(_deliver, news)
            return
        self._orders[ticket] = order

    def _forget(self, order: Order) -> None:
        if order.ticket in self._orders:
            del self._orders[order.ticket]
            self._engine.close(order.ticket)


def _deliver(news: list[tuple[Order, News]]) -> None:
    for order, own in news:
        if not order.is_cancelled:
            order.deliver(own)
