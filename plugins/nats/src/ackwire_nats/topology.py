"""Finds or creates streams and durable consumers. What exists is never changed."""

from typing import Any

from ackwire.broker import BrokerRefused, Subscription
from ackwire_nats.connection import ApiError, Connection
from ackwire_nats.names import as_name, covers
from ackwire_nats.options import NatsOptions

SECOND = 10**9
CONSUMER_NOT_FOUND, STREAM_NOT_FOUND = 10014, 10059
_MOST_PUSHED = 1000


async def find_stream(connection: Connection, subject: str, *, create: bool) -> str:
    """The name of the stream that stores a subject."""
    options = connection.options
    if options.stream and not create:
        return options.stream
    if options.stream:
        names = [options.stream] if await _info(connection, f"STREAM.INFO.{options.stream}") else []
    else:
        names = (await connection.api("STREAM.NAMES", {"subject": subject}))["streams"] or []
    if len(names) > 1:
        raise BrokerRefused(
            f"{subject} is in several streams ({', '.join(names)}): name one in options.stream"
        )
    if names:
        return str(names[0])
    if not create:
        raise BrokerRefused(
            f"no stream stores {subject}: create one, or set options.create_stream = true"
        )
    subjects = options.subjects or [subject]
    name = options.stream or as_name(subjects[0])
    config = {"name": name, "subjects": subjects, "num_replicas": options.replicas}
    await connection.api(f"STREAM.CREATE.{name}", config | {"storage": "file"})
    return name


async def ensure_storage(connection: Connection, subject: str) -> None:
    """Make sure that what is published to a subject is kept, though nobody consumes it."""
    name = await find_stream(connection, subject, create=True)
    if (await connection.api(f"STREAM.INFO.{name}"))["config"]["retention"] == "interest":
        raise BrokerRefused(
            f"{subject} is in the stream {name}, whose retention by interest would drop dead "
            "letters: set dead_letter to a subject outside it"
        )


async def bind(connection: Connection, subscription: Subscription) -> dict[str, Any]:
    """JetStream's description of the group's durable consumer."""
    options, (source,) = connection.options, subscription.sources
    create = options.create_stream or subscription.browsing
    stream, name = await find_stream(connection, source, create=create), as_name(subscription.group)
    info = await _info(connection, f"CONSUMER.INFO.{stream}.{name}")
    if info is None:
        config = _new_config(options, subscription, stream, name)
        return await connection.api(
            f"CONSUMER.CREATE.{stream}.{name}.{source}", {"stream_name": stream, "config": config}
        )
    if fault := _misfit(info["config"], options) or await _other_subjects(connection, info, source):
        raise BrokerRefused(f"the consumer {name} on the stream {stream} {fault}")
    return info


async def _info(connection: Connection, request: str) -> dict[str, Any] | None:
    try:
        return await connection.api(request)
    except ApiError as error:
        if error.number in (CONSUMER_NOT_FOUND, STREAM_NOT_FOUND):
            return None
        raise


def _new_config(
    options: NatsOptions, subscription: Subscription, stream: str, name: str
) -> dict[str, Any]:
    config = {
        "name": name,
        "durable_name": name,
        "filter_subject": subscription.sources[0],
        "deliver_policy": "all",
        "ack_policy": "explicit",
        "ack_wait": round(options.ack_wait * SECOND),
    }
    if options.mode == "pull":
        # Each process limits itself. A shared limit would let delayed messages stop them all.
        return config | {"max_ack_pending": -1}
    return config | {
        # The same in every process, so that two which start together agree.
        "deliver_subject": f"{options.inbox_prefix}.ackwire.{stream}.{name}",
        "deliver_group": name,
        "max_ack_pending": min(subscription.max_prefetch, _MOST_PUSHED),
        "flow_control": True,
        "idle_heartbeat": 2 * SECOND,
    }


def _misfit(config: dict[str, Any], options: NatsOptions) -> str | None:
    if config["ack_policy"] != "explicit":
        return (
            f"has the ack policy {config['ack_policy']}, under which the server also settles "
            "messages that are unfinished: use an explicit one, or another group"
        )
    mode = "push" if config.get("deliver_subject") else "pull"
    if mode != options.mode:
        return f'is a {mode} consumer: set options.mode = "{mode}", or use another group'
    if config.get("headers_only"):
        return "delivers no bodies: use another group"
    return None


async def _other_subjects(connection: Connection, info: dict[str, Any], source: str) -> str | None:
    config = info["config"]
    if config.get("filter_subject"):
        subjects = [config["filter_subject"]]
        fits = subjects == [source]
    else:
        subjects = config.get("filter_subjects")
        if not subjects:
            stream = await connection.api(f"STREAM.INFO.{info['stream_name']}")
            subjects = stream["config"].get("subjects") or []
        fits = all(covers(source, subject) for subject in subjects)
    if fits:
        return None
    return f"reads {', '.join(subjects)}, not {source}: change the source, or use another group"
