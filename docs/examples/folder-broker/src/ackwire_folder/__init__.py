"""A folder of files as the queue: `folder:///spool` is relative, `folder:////var/spool` is not."""

from pathlib import Path

from ackwire.broker import (
    STOP,
    Action,
    Broker,
    Code,
    ConfigError,
    Effect,
    Link,
    Options,
    PositiveSeconds,
    Subscription,
    Verb,
    leased,
)
from ackwire_folder.consumer import FolderConsumer
from ackwire_folder.producer import FolderProducer
from ackwire_folder.queue import Queue


class FolderCode(Code):
    ARCHIVE_FAILED = -24, "*ARCHIVE failed: the message is settled or no longer ours"


ARCHIVE = Verb(
    "*ARCHIVE",
    "never deliver again, and keep the file in archive/",
    Action(Effect.DISCARD),
    failed=FolderCode.ARCHIVE_FAILED,
)


class FolderOptions(Options):
    lease: PositiveSeconds = 30.0
    """Seconds after which the files of a process that died are delivered again."""


class FolderBroker(Broker[FolderOptions]):
    api_version = 1
    name = "folder"
    options_model = FolderOptions
    verbs = (leased.ACK, leased.NACK, leased.IN_PROGRESS, ARCHIVE, STOP)

    @property
    def root(self) -> Path:
        return self.folder / self.url.path

    def check(self, subscription: Subscription) -> None:
        try:
            Queue(self.root, subscription.sources[0])
        except ValueError as error:
            raise ConfigError(str(error)) from None

    def consumer(self, subscription: Subscription, link: Link) -> FolderConsumer:
        queue = Queue(self.root, subscription.sources[0]).create()
        return FolderConsumer(queue, self.options.lease, link)

    def producer(self) -> FolderProducer:
        return FolderProducer(self.root)
