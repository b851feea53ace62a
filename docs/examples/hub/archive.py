"""Files each document under the name of the service that took it."""

import logging
from pathlib import Path

from ackwire import Message, Subscriber

ARCHIVE = Path(__file__).with_name("archived")
log = logging.getLogger("hub")


def on_message(message: Message, subscriber: Subscriber) -> None:
    meta = message.meta
    folder = ARCHIVE / subscriber.name
    folder.mkdir(parents=True, exist_ok=True)
    # A redelivery has the same id, so it writes the same file again.
    name = f"{message.id}-{meta['size_group']}-{meta['priority']}.{meta['format']}"
    (folder / name).write_bytes(message.body)
    log.info("%s filed %s from %r", subscriber.name, name, meta.get("sender"))
