import json
import time

import pytest

import ackwire
from ackwire.testing.conformance import Client, Conformance, Probe


class FolderClient(Client):
    """Sees the queue as any other program would: as files."""

    scheme = "folder"
    hasty_options = {"lease": 1.5}
    patience = 1.5

    @property
    def url(self):
        return f"folder:///{self.folder}"

    def open(self):
        self.create(self.source)

    def create(self, destination):
        for part in ("new", "again", "headers"):
            (self.folder / destination / part).mkdir(parents=True)

    def send(self, messages):
        for message in messages:
            queue, name = self.folder / message.destination, str(time.time_ns())
            (queue / "headers" / name).write_text(json.dumps(message.headers_with_key()))
            (queue / name).write_bytes(message.body)
            (queue / name).rename(queue / "new" / name)

    def files(self, queue, *parts):
        return [path for part in parts for path in sorted(self.folder.glob(f"{queue}/{part}/*"))]

    def held(self):
        return len(self.files(self.source, "new", "again", "taken"))

    def read(self, destination):
        headers = {path.name: path.read_text() for path in self.files(destination, "headers")}
        return [
            ackwire.Outgoing(
                destination, path.read_bytes(), headers=json.loads(headers.get(path.name, "[]"))
            )
            for path in self.files(destination, "again", "new")
        ]

    def revoke(self):
        for path in self.files(self.source, "taken"):
            path.rename(self.folder / self.source / "again" / path.name.partition("-")[2])


class TestFolder(Conformance):
    client_type = FolderClient

    def test_archive_keeps_the_file_and_has_a_code_of_its_own(self, client):
        with Probe(client, b"keep me", ack="manual") as probe:
            probe.until_ended(1)
            assert [probe.calls[0].respond("*ARCHIVE") for _ in range(2)] == [0, -24]
        assert [path.read_bytes() for path in client.files(client.source, "archive")] == [
            b"keep me"
        ]

    def test_the_files_of_a_dead_process_come_again(self, client):
        taken = client.folder / client.source / "taken"
        taken.mkdir()
        (taken / f"{time.time() + 0.2}-left").write_bytes(b"left behind")
        with Probe(client) as probe:
            probe.until_ended(1)
        assert (probe.bodies, probe.calls[0].redelivered) == ([b"left behind"], True)

    def test_a_destination_cannot_leave_the_folder(self, client):
        with ackwire.Publisher(client.url) as publisher, pytest.raises(ackwire.PublishError):
            publisher.publish("../outside", b"x")
