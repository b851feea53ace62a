"""A nats-py client on a private event loop, which runs only while its owner is inside `run`."""

import asyncio
import contextlib
import json
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

import uvloop
from nats import errors
from nats.aio.client import Client
from nats.aio.msg import Msg
from nats.aio.subscription import Subscription

from ackwire.broker import (
    BrokerError,
    BrokerRefused,
    ConnectionLost,
    Doorbell,
    Url,
    authority,
    closed_on_error,
    tls_refused,
)
from ackwire_nats.api import CONSUMER_NOT_FOUND, STREAM_NOT_FOUND, ApiError, NoJetStream, result_of
from ackwire_nats.options import NatsOptions
from ackwire_nats.seams import watch_client_tasks

T = TypeVar("T")
_CLOSE_SECONDS = 1.0
_ASK_AGAIN_SECONDS = 1.0
# A client whose socket broke has closed by then.
_SETTLING_SECONDS = 0.25
_DENIAL = re.compile(r'permissions violation for \w+ (?:to|with reply of) "(.*?)"(?: |$)')


class Connection:
    """One connection. Only the runtime reconnects, so that it knows which deliveries are stale."""

    def __init__(self, url: Url, options: NatsOptions, name: str) -> None:
        self.options = options
        self.api_prefix = f"$JS.{options.domain}.API" if options.domain else "$JS.API"
        self.client = Client()
        # On the main thread, uvloop sets up signal handling each time that it is run.
        on_main = threading.current_thread() is threading.main_thread()
        self.loop = asyncio.new_event_loop() if on_main else uvloop.new_event_loop()
        self.failure: BrokerError | None = None
        self.denials: dict[str, str] = {}
        """What the server said, by the subject that it denied. nats-py lowers the case of both."""
        self.on_unreadable: Callable[[], None] = lambda: self.fail(
            ConnectionLost("nats-py could not read a message; its subject may not be UTF-8")
        )
        """Called if the client stops reading, as it does at a subject that is not UTF-8."""
        self._cause: Exception | None = None
        self._waiter: asyncio.Future[None] | None = None
        self._watched: int | None = None
        with closed_on_error(self.close):
            self.run(self._connect(url, name))

    async def _connect(self, url: Url, name: str) -> None:
        options = self.options
        try:
            await self.client.connect(
                [f"nats://{authority(*address)}" for address in url.addresses()],
                name=name,
                error_cb=self._on_error,
                disconnected_cb=self._on_disconnect,
                allow_reconnect=False,
                max_reconnect_attempts=1,  # 0 would mean for ever
                reconnect_time_wait=0,
                connect_timeout=options.timeout,  # type: ignore[arg-type]
                ping_interval=options.heartbeat,  # type: ignore[arg-type]
                tls=options.tls.context() if options.tls else None,
                tls_handshake_first=options.tls_first,
                user=url.username,
                password=url.password,
                token=url.username if url.password is None else None,
                user_credentials=options.credentials_file,
                nkeys_seed=str(options.nkey_file) if options.nkey_file else None,
                inbox_prefix=options.inbox_prefix,
                pending_size=0,  # no forced flush, which would wait without a limit
                skip_subject_validation=True,  # users' subjects are checked once, elsewhere
            )
        except errors.NoServersError as error:
            raise self._cause or error from None
        except (ConnectionResetError, BrokenPipeError) as error:
            # Under TLS 1.3 this may be all that a client hears of a refusal.
            hint = "if it uses TLS, it may want a client certificate"
            raise ConnectionLost(f"NATS hung up during the handshake; {hint}") from error
        watch_client_tasks(lambda: self.loop.call_later(_SETTLING_SECONDS, self._check_reading))

    def _check_reading(self) -> None:
        """One of the client's tasks has ended, which is normal only if it has disconnected."""
        if self.client.is_connected:
            self.on_unreadable()

    async def subscribe(
        self, subject: str, callback: Callable[[Msg], Awaitable[None]], queue: str = ""
    ) -> Subscription:
        """Without nats-py's limits on what waits for the callback, beyond which it would drop."""
        return await self.client.subscribe(
            subject, queue, callback, pending_msgs_limit=0, pending_bytes_limit=0
        )

    async def open_inbox(self, subject: str, callback: Callable[[Msg], Awaitable[None]]) -> None:
        """Subscribe, and raise if the server does not allow it."""
        await self.subscribe(subject, callback)
        await self.flush(self.options.timeout)
        self.check_permissions()

    def keep_alive(self) -> None:
        """Let the client answer the server's pings."""
        self.run(asyncio.sleep(0))
        self.check()

    def run(self, work: Coroutine[Any, Any, T]) -> T:
        try:
            return self.loop.run_until_complete(work)
        except (errors.Error, OSError) as error:
            raise self.failure or _translated(error) from error

    async def wait(self, timeout: float, doorbell: Doorbell | None = None) -> None:
        """Wait for the timeout, the doorbell, a call of `wake`, a failure or a denial."""
        self.check()
        self._waiter = self.loop.create_future()
        timer = self.loop.call_later(timeout, self.wake)
        self._watch(doorbell)
        try:
            await self._waiter
        finally:
            timer.cancel()

    def _watch(self, doorbell: Doorbell | None) -> None:
        """It stays watched between waits, because adding and removing it takes system calls."""
        descriptor = doorbell.fileno() if doorbell else None
        if descriptor != self._watched:
            if self._watched is not None:
                self.loop.remove_reader(self._watched)
            if descriptor is not None:
                self.loop.add_reader(descriptor, self.wake)
            self._watched = descriptor

    def wake(self, *_: object) -> None:
        if self._waiter is not None:
            waiter, self._waiter = self._waiter, None
            if not waiter.done():
                waiter.set_result(None)

    def fail(self, failure: BrokerError) -> None:
        self.failure = self.failure or failure
        self.wake()

    def check(self) -> None:
        if self.failure is not None:
            raise self.failure

    async def _on_error(self, error: Exception) -> None:
        self._cause = error
        if denial := _DENIAL.search(str(error)):
            self.denials[denial[1]] = str(error)
            self.wake()

    async def _on_disconnect(self) -> None:
        self.fail(_translated(self.client.last_error or errors.ConnectionClosedError()))

    def check_permissions(self) -> None:
        for denial in self.denials.values():
            raise BrokerRefused(denial)

    async def flush(self, timeout: float, *, despite_denials: bool = False) -> None:
        """Return once the server has read all that was published."""
        # The client's ping would overtake what it has not written yet.
        await asyncio.sleep(0)
        await self.until(self.client.flush(timeout), despite_denials)  # type: ignore[arg-type]
        self.check()

    async def request(self, subject: str, body: bytes, timeout: float) -> bytes:
        return (await self.until(self.client.request(subject, body, timeout))).data

    async def until(self, work: Coroutine[Any, Any, T], despite_denials: bool = False) -> T:
        """Await a call of the client, which alone would wait on after a denial or disconnect."""
        task = self.loop.create_task(work)
        task.add_done_callback(self.wake)
        try:
            while not task.done():
                if not despite_denials:
                    self.check_permissions()
                await self.wait(self.options.timeout)
            return task.result()
        finally:
            task.cancel()

    async def ask(self, request: str, body: object = None) -> dict[str, Any]:
        """Ask JetStream. nats-py's typed manager drops fields and matches that are needed here."""
        data = b"" if body is None else json.dumps(body).encode()
        reply = await self.client.request(self._subject(request), data, self.options.timeout)
        return result_of(request, reply.data)

    async def api(self, request: str, body: object = None) -> dict[str, Any]:
        """As `ask`, for a request that can be repeated. It also ends at a denial or disconnect."""
        try:
            return await self.until(self._ask_until_answered(request, body))
        finally:
            self.forget_denial(request)

    async def _ask_until_answered(self, request: str, body: object) -> dict[str, Any]:
        # A cluster drops what it is asked during an election. The first try sets the deadline.
        tries: list[asyncio.Task[dict[str, Any]]] = []
        try:
            while True:
                tries.append(self.loop.create_task(self.ask(request, body)))
                done, _ = await asyncio.wait(
                    tries, timeout=_ASK_AGAIN_SECONDS, return_when=asyncio.FIRST_COMPLETED
                )
                if done:
                    return done.pop().result()
        finally:
            for task in tries:
                task.cancel()
            await asyncio.gather(*tries, return_exceptions=True)

    async def look_up(self, request: str) -> dict[str, Any] | None:
        """As `api`, but None for a stream or consumer that does not exist."""
        try:
            return await self.api(request)
        except ApiError as error:
            if error.number in (CONSUMER_NOT_FOUND, STREAM_NOT_FOUND):
                return None
            raise

    def forget_denial(self, request: str) -> None:
        self.denials.pop(self._subject(request).lower(), None)

    def _subject(self, request: str) -> str:
        return f"{self.api_prefix}.{request}"

    def close(self) -> None:
        self.loop.run_until_complete(self._close())
        self.loop.close()

    async def _close(self) -> None:
        self._watch(None)
        with contextlib.suppress(errors.Error, OSError):
            await asyncio.wait_for(self.client.close(), _CLOSE_SECONDS)
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=_CLOSE_SECONDS)


def _translated(error: Exception) -> BrokerError:
    text = str(error) or type(error).__name__
    if isinstance(error, errors.NoRespondersError):
        # A server that is shutting down says this too.
        return NoJetStream("JetStream does not answer: is it enabled, and in this domain?")
    if isinstance(error, errors.TimeoutError):
        return ConnectionLost("NATS did not answer in time; a cluster may be without a leader")
    if tls_refused(error) or isinstance(error, errors.SecureConnWantedError):
        return BrokerRefused(f"TLS failed: {text}")
    if isinstance(error, errors.AuthorizationError) or "authorization violation" in text.lower():
        return BrokerRefused(f"NATS refused the credentials: {text}")
    return ConnectionLost(f"no connection to NATS: {text}")
