"""The embedded queue's peers. Every commit is synced to disk, as in ackwire-queue.

The benchmark fills and counts them through these classes. With `handle`, one is the worker.
"""

import asyncio
import signal
import time
from contextlib import asynccontextmanager

import uvloop

BATCH = 1000


class Huey:
    """It deletes a task before running it, so it does less than at-least-once needs."""

    def __init__(self, url, handle=None):
        from huey import SqliteHuey

        self.huey = SqliteHuey(filename=url.removeprefix("sqlite:///"), fsync=True, results=False)
        self.task = self.huey.task(name="order")(lambda body: handle(body))

    def put(self, bodies):
        self.huey.storage.conn.execute("PRAGMA synchronous = OFF")  # The loader's alone.
        for body in bodies:
            self.task(body)

    def left(self):
        return self.huey.pending_count()

    def work(self):
        self.huey.create_consumer(periodic=False, initial_delay=0.01, max_delay=0.01).run()


class Litequeue:
    def __init__(self, url, handle=None):
        from litequeue import LiteQueue

        self.queue, self.handle = LiteQueue(url.removeprefix("sqlite:///")), handle
        self.queue.conn.execute("PRAGMA synchronous = FULL")

    def put(self, bodies):
        with self.queue.transaction():
            for body in bodies:
                self.queue.put(body.decode())

    def left(self):
        return self.queue.qsize()

    def work(self):
        while True:
            if message := self.queue.pop():
                self.handle(message.data)
                self.queue.done(message.message_id)
            else:
                time.sleep(0.01)


class Pgqueuer:
    def __init__(self, url, handle=None):
        self.url, self.handle = url, handle
        if handle is None:
            self._ask(lambda queries: queries.install())

    @asynccontextmanager
    async def _driver(self):
        import asyncpg
        from pgqueuer import AsyncpgDriver

        connection = await asyncpg.connect(self.url)
        try:
            yield AsyncpgDriver(connection)
        finally:
            await connection.close()

    def _ask(self, question):
        from pgqueuer import Queries

        async def ask():
            async with self._driver() as driver:
                return await question(Queries(driver))

        return asyncio.run(ask())

    def put(self, bodies):
        names, priorities = ["order"] * len(bodies), [0] * len(bodies)
        self._ask(lambda queries: queries.enqueue(names, bodies, priorities))

    def left(self):
        return sum(row.count for row in self._ask(lambda queries: queries.queue_size()))

    def work(self):
        from pgqueuer import Queries, QueueManager

        async def order(job):
            self.handle(job.payload)

        async def run():
            async with self._driver() as driver:
                manager = QueueManager(Queries(driver))
                manager.entrypoint("order")(order)
                asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, manager.shutdown.set)
                await manager.run(batch_size=BATCH)

        uvloop.run(run())


class Procrastinate:
    def __init__(self, url, handle=None):
        from procrastinate import App, PsycopgConnector, SyncPsycopgConnector

        async def order(body):
            handle(body)

        connector = PsycopgConnector if handle else SyncPsycopgConnector
        self.app = App(connector=connector(conninfo=url))
        self.task = self.app.task(name="order")(order)
        if handle is None:
            with self.app.open():
                self.app.schema_manager.apply_schema()

    def put(self, bodies):
        with self.app.open():
            self.task.batch_defer(*({"body": body.decode()} for body in bodies))

    def left(self):
        with self.app.open():
            return len(list(self.app.job_manager.list_jobs()))

    def work(self):
        async def run():
            async with self.app.open_async():
                await self.app.run_worker_async(concurrency=16, delete_jobs="successful")

        uvloop.run(run())


PEERS = {peer.__name__.lower(): peer for peer in (Huey, Litequeue, Pgqueuer, Procrastinate)}
