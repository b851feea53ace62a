"""Confirmed publishing."""

from collections.abc import Mapping, Sequence
from functools import partial

import confluent_kafka
from confluent_kafka import KafkaError, KafkaException
from confluent_kafka.admin import AdminClient, NewTopic  # type: ignore[attr-defined]

from ackwire.broker import BrokerRefused, Outgoing, Producer, PublishError, to_bytes
from ackwire_kafka.connection import Connection, translate
from ackwire_kafka.settings import LARGEST_MESSAGE_BYTES, Settings
from ackwire_kafka.topics import topic_fault

_FLUSH_SLICE_SECONDS = 0.1
_UNREACHED = frozenset(
    {
        KafkaError._MSG_TIMED_OUT,
        KafkaError._TIMED_OUT,
        KafkaError._TRANSPORT,
        KafkaError._PURGE_QUEUE,
        KafkaError._PURGE_INFLIGHT,
        KafkaError._FATAL,
    }
)
# The broker refuses a whole batch for one bad record, or for the sum of their sizes.
_BY_BATCH = frozenset(
    {
        KafkaError.MSG_SIZE_TOO_LARGE,
        KafkaError.RECORD_LIST_TOO_LARGE,
        KafkaError.INVALID_RECORD,
        KafkaError._INVALID_DIFFERENT_RECORD,
    }
)
_DEAD_LETTER_TOPIC = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    # A dead letter is larger than its original, which may come from a topic with a high limit.
    "max.message.bytes": str(LARGEST_MESSAGE_BYTES),
}


def _note(failures: dict[int, KafkaError], position: int, error: KafkaError, _: object) -> None:
    failures[position] = error


class KafkaProducer(Producer):
    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._connection = Connection(settings)
        self._client = self._connection.new_client(confluent_kafka.Producer, settings.producer())
        self._valid_topic: str | None = None
        try:
            self._connection.establish(self._client)
        except BaseException:
            self.close()
            raise

    def send(self, messages: Sequence[Outgoing]) -> Mapping[int, PublishError]:
        return {
            position: PublishError(f"{messages[position].destination}: {error.str()}")
            for position, error in self._deliver(messages, range(len(messages))).items()
        }

    def _deliver(
        self, messages: Sequence[Outgoing], positions: Sequence[int]
    ) -> dict[int, KafkaError]:
        failures: dict[int, KafkaError] = {}
        for position in positions:
            try:
                self._enqueue(messages[position], partial(_note, failures, position))
            except KafkaException as refusal:
                failures[position] = refusal.args[0]
            except (TypeError, ValueError) as refusal:
                failures[position] = KafkaError(KafkaError._INVALID_ARG, str(refusal))
        while self._client.flush(_FLUSH_SLICE_SECONDS) and not self._connection.failure:
            pass
        if self._connection.failure:
            raise self._connection.failure
        if any(error.code() in _UNREACHED for error in failures.values()):
            raise self._connection.outage()
        suspects = sorted(place for place, error in failures.items() if error.code() in _BY_BATCH)
        if len(suspects) > 1:
            for position in suspects:
                del failures[position]
            middle = len(suspects) // 2
            failures |= self._deliver(messages, suspects[:middle])
            failures |= self._deliver(messages, suspects[middle:])
        return failures

    def _enqueue(self, message: Outgoing, on_failure: partial[None]) -> None:
        topic = message.destination
        if topic != self._valid_topic:
            if fault := topic_fault(topic):
                raise ValueError(fault)
            self._valid_topic = topic
        body = None if message.is_null else message.body
        if not message.headers:
            self._client.produce(topic, body, message.key, -1, on_failure)
            return
        headers: list[tuple[str, str | bytes | None]] = []
        for name, value in message.headers:
            # The client would cut a name at a NUL, and crashes on one that does not encode.
            if 0 in str.encode(name):
                raise ValueError(f"the header name {name!r} holds a NUL")
            headers.append((name, value if value is None else to_bytes(value)))
        self._client.produce(topic, body, message.key, -1, on_failure, headers=headers)

    def create(self, destination: str) -> None:
        timeout = self._settings.options.timeout
        topic = NewTopic(destination, num_partitions=1, config=_DEAD_LETTER_TOPIC)
        properties = self._settings.admin() | {"allow.auto.create.topics": False}
        with Connection(self._settings).new_client(AdminClient, properties) as admin:
            try:
                # Look first: a user who may write to the topic need not be one who may create it.
                if admin.list_topics(destination, timeout).topics[destination].error is not None:
                    admin.create_topics([topic], request_timeout=timeout)[destination].result()
            except KafkaException as refusal:
                error, subject = refusal.args[0], f"creating the dead-letter topic {destination}"
                if error.code() in (KafkaError.POLICY_VIOLATION, KafkaError.INVALID_CONFIG):
                    raise BrokerRefused(f"{subject}: {error.str()}") from None
                if error.code() != KafkaError.TOPIC_ALREADY_EXISTS:
                    raise translate(error, subject) from None

    def keep_alive(self) -> None:
        self._client.poll(0)

    def close(self) -> None:
        self._client.purge()
        self._client.close()
