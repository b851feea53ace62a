"""How far a consumer is behind."""

import contextlib
from collections.abc import Mapping, Sequence

from confluent_kafka import KafkaException, TopicPartition
from confluent_kafka.admin import AdminClient, OffsetSpec  # type: ignore[attr-defined]

from ackwire.broker import Depth
from ackwire_kafka.connection import Connection
from ackwire_kafka.settings import Settings

_PATIENCE_SECONDS = 0.5


class LagMeter:
    """Asks on a connection of its own, opened when first needed.

    The consumer learns a partition's end only by fetching, which stops just when the lag matters;
    and a question on its connection would wait behind an idle fetch.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._admin: AdminClient | None = None

    def measure(
        self, fetched: Sequence[TopicPartition], acknowledged: Mapping[tuple[str, int], int]
    ) -> Depth:
        """`backlog` counts the offsets not yet fetched; `lag` those not yet acknowledged."""
        if not fetched:
            return Depth(0, {"lag": {}})
        if self._admin is None:
            self._admin = Connection(self._settings).new_client(AdminClient, self._settings.admin())
        self._admin.poll(0)
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        asked = {TopicPartition(each.topic, each.partition): latest for each in fetched}
        answers = self._admin.list_offsets(asked, request_timeout=self._settings.options.timeout)
        backlog, lag = 0, {}
        with contextlib.suppress(KafkaException, TimeoutError):
            ends = {
                (each.topic, each.partition): answer.result(_PATIENCE_SECONDS).offset
                for each, answer in answers.items()
            }
            if ends.keys() <= acknowledged.keys():
                for each in fetched:
                    end, done = (
                        ends[each.topic, each.partition],
                        acknowledged[each.topic, each.partition],
                    )
                    backlog += max(0, end - max(each.offset, done))
                    lag[f"{each.topic}/{each.partition}"] = max(0, end - done)
                return Depth(backlog, {"lag": lag})
        return Depth()

    def close(self) -> None:
        self._admin = None
