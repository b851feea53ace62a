"""The requests that the plugin makes, through boto3. Any thread may make them."""

import os
import threading
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from botocore.exceptions import BotoCoreError, ClientError, NoRegionError

from ackwire.broker import BrokerRefused
from ackwire_sqs import limits
from ackwire_sqs.errors import NoSuchQueue, RequestRefused, reason_of, translated
from ackwire_sqs.options import SqsOptions

T = TypeVar("T")
R = TypeVar("R")
Fields = dict[str, Any]

_TRIES = 3
_COUNTS = {
    "ApproximateNumberOfMessages": "backlog",
    "ApproximateNumberOfMessagesNotVisible": "in_flight",
    "ApproximateNumberOfMessagesDelayed": "delayed",
}
_SYSTEM_ATTRIBUTES = [
    "ApproximateFirstReceiveTimestamp",
    "ApproximateReceiveCount",
    "MessageGroupId",
    "SentTimestamp",
]


class _Sessions:
    """One for each profile, since a session takes a tenth of a second to load the API."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._by_profile: dict[str | None, Any] = {}
        self._lock = threading.Lock()  # A client may be shared by threads, but a session not.

    def client(self, region: str | None, options: SqsOptions, wait: int) -> Any:
        # Here, so that commands which only read the declaration start quickly.
        import boto3
        from botocore.config import Config

        config = Config(
            connect_timeout=options.timeout,
            read_timeout=options.timeout + wait,
            # A long poll that is tried again would outlast the stop that waits for it.
            retries={"mode": "standard", "total_max_attempts": 1 if wait else _TRIES},
            max_pool_connections=256,
            parameter_validation=False,
        )
        with self._lock:
            sessions, profile = self._by_profile, options.profile
            session = sessions.pop(profile, None) or boto3.Session(profile_name=profile)
            client = session.client("sqs", region, endpoint_url=options.endpoint_url, config=config)
            sessions[profile] = session
        return client

    def drop(self, profile: str | None) -> None:
        """A session reads a file of credentials only once, and that may have been renewed."""
        with self._lock:
            self._by_profile.pop(profile, None)


_sessions = _Sessions()
os.register_at_fork(after_in_child=_sessions.forget)


class SqsClient:
    """Its methods raise only `BrokerError`."""

    def __init__(self, region: str | None, account: str | None, options: SqsOptions) -> None:
        self._owner = {"QueueOwnerAWSAccountId": account} if account else {}
        self._options = options
        self._urls: dict[str, str] = {}
        try:
            self._quick = _sessions.client(region, options, 0)
            self._patient = _sessions.client(region, options, options.wait)
        except NoRegionError:
            raise BrokerRefused("SQS needs a region: write one, as in sqs://eu-west-1") from None
        except (BotoCoreError, ValueError) as error:
            raise translated(error, "cannot set up boto3") from error
        self.pool = ThreadPoolExecutor(options.parallel_requests, "ackwire-sqs")

    def close(self) -> None:
        self.pool.shutdown(wait=False, cancel_futures=True)
        self._quick.close()
        self._patient.close()

    def in_parallel(self, work: Callable[[T], R], jobs: Sequence[T]) -> Iterable[R]:
        return map(work, jobs) if len(jobs) < 2 else self.pool.map(work, jobs)

    def queue_url(self, queue: str) -> str:
        if (url := self._urls.get(queue)) is None:
            found = self._call(self._quick.get_queue_url, queue, QueueName=queue, **self._owner)
            url = self._urls[queue] = found["QueueUrl"]
        return url

    def ensure_queue(self, queue: str, **attributes: str) -> None:
        """Only a missing queue needs the permission to create one."""
        try:
            self.queue_url(queue)
        except NoSuchQueue:
            if self._owner:
                raise
            attributes |= {"FifoQueue": "true"} if queue.endswith(limits.FIFO) else {}
            made = self._call(
                self._quick.create_queue, queue, QueueName=queue, Attributes=attributes
            )
            time.sleep(limits.NEW_QUEUE_SECONDS)
            self._urls[queue] = made["QueueUrl"]

    def receive(self, queue: str, count: int, wait: int, lease: int) -> list[Fields]:
        answer = self._call(
            self._patient.receive_message,
            queue,
            QueueUrl=self.queue_url(queue),
            MaxNumberOfMessages=count,
            WaitTimeSeconds=wait,
            VisibilityTimeout=lease,
            MessageAttributeNames=["All"],
            MessageSystemAttributeNames=_SYSTEM_ATTRIBUTES,
        )
        return list(answer.get("Messages", ()))

    def counts(self, queue: str) -> dict[str, int]:
        """`backlog`, `in_flight` and `delayed`. They may be a minute old."""
        request = {"QueueUrl": self.queue_url(queue), "AttributeNames": list(_COUNTS)}
        found = self._call(self._quick.get_queue_attributes, queue, **request)["Attributes"]
        return {ours: int(found[theirs]) for theirs, ours in _COUNTS.items()}

    def batch(
        self, method: str, queue: str, entries: Sequence[Mapping[str, Any]]
    ) -> dict[int, str]:
        """Call one of boto3's `..._batch` methods. Returns the refused entries' reasons."""
        numbered = [{"Id": str(at), **entry} for at, entry in enumerate(entries)]
        request = {"QueueUrl": self.queue_url(queue), "Entries": numbered}
        answer = self._call(getattr(self._quick, method), queue, **request)
        return {int(failed["Id"]): reason_of(failed) for failed in answer.get("Failed", ())}

    def _call(self, method: Callable[..., Fields], queue: str, **request: Any) -> Fields:
        try:
            return method(**request)
        except (BotoCoreError, ClientError) as error:
            failure = translated(error, f"{method.__name__} on the SQS queue {queue}")
            if isinstance(error, ClientError) and not isinstance(failure, RequestRefused):
                _sessions.drop(self._options.profile)
            raise failure from error
