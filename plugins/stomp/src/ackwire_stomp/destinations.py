"""The protocol leaves destinations to the server. These are the forms that servers share."""

from collections.abc import Mapping

_QUEUES = ("/queue/", "/amq/queue/")
_TOPICS = ("/topic/", "/exchange/")
_DURABILITY_HEADERS = ("activemq.subscriptionName", "durable-subscription-name")


def queue_name(destination: str) -> str | None:
    """The queue that it names, if any. A bare name is a queue."""
    for prefix in _QUEUES:
        if destination.startswith(prefix):
            return destination.removeprefix(prefix)
    return None if destination.startswith("/") else destination


def is_transient(source: str, headers: Mapping[str, object]) -> bool:
    """Whether the subscription, and all that it has not acknowledged, ends with the connection."""
    durable = "true" in (headers.get("durable"), headers.get("persistent"))
    durable |= any(name in headers for name in _DURABILITY_HEADERS)
    return source.startswith(_TOPICS) and not durable


def on_the_wire(destination: str, rabbitmq: bool) -> str:
    if destination.startswith("/"):
        return destination
    return "/queue/" + (destination.replace("/", "%2F") if rabbitmq else destination)


def undeclared(destination: str) -> str:
    """RabbitMQ's name for using a queue as it is. `/queue/` declares it, with no arguments."""
    return "/amq" + destination
