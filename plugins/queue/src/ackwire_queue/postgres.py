"""The queue in PostgreSQL, for many machines."""

import math
import re
import ssl
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from string import Template
from typing import Any

import psycopg
from psycopg.conninfo import make_conninfo
from psycopg.types.string import TextBinaryLoader
from pydantic_core import to_json

from ackwire.broker import (
    BrokerError,
    BrokerRefused,
    ConnectionLost,
    Doorbell,
    NetworkOptions,
    Tls,
    Url,
    register_secret,
)
from ackwire_queue.database import Database, DiskFull, Entry, Row
from ackwire_queue.watchdog import Watchdog

_DIALECT = {
    "now": "CAST(date_part('epoch', statement_timestamp()) * 1000000 AS bigint)",
    "among": "= ANY(CAST(:ids AS bigint[]))",
    "numbered": "unnest(CAST(:ids AS bigint[])) WITH ORDINALITY AS numbered (value, place)",
    "list": "json_agg",
    "skip_locked": "FOR UPDATE SKIP LOCKED",
    "serial": "BIGSERIAL PRIMARY KEY",
    "key": "BIGINT PRIMARY KEY",
    "bytes": "BYTEA",
    # Every row soon dies, and the dead ones lie at the head of the queue.
    "tuned": "WITH (autovacuum_vacuum_scale_factor = 0.01, autovacuum_vacuum_cost_delay = 0)",
}
# A queue swings between empty and huge faster than its statistics follow. Every statement has
# one right plan, by an index, so the planner is left no other.
_SESSION = """
    SET enable_seqscan = off; SET enable_bitmapscan = off; SET enable_sort = off; SET jit = off;
    SET plan_cache_mode = force_generic_plan;
    SET default_transaction_isolation = 'read committed';
    SET idle_in_transaction_session_timeout = {milliseconds};
    SELECT set_config('synchronous_commit', 'on', false)
        WHERE current_setting('synchronous_commit') = 'off'
"""
# One statement, so one round trip. The row lock keeps the settings as they are until it commits.
_APPEND = """
    WITH queue AS (
        SELECT id FROM ackwire_queues WHERE id = :queue AND revision = :revision FOR SHARE
    ), new AS (
        SELECT nextval('ackwire_messages_id_seq') AS id, entry.*
        FROM queue, json_to_recordset(CAST(:entries AS json)) AS entry (
            size_group smallint, priority smallint, size int, format text, given_priority smallint,
            headers text, envelope text, key int, body int, start int
        )
    ), scheduled AS (
        INSERT INTO ackwire_messages (id, queue, arrived_at, size_group, priority, size)
        SELECT id, :queue, $now, size_group, priority, size FROM new
    ), stored AS (
        INSERT INTO ackwire_contents (id, format, given_priority, headers, envelope, key, body)
        SELECT id, format, given_priority, headers, envelope,
            substr(:packed, start + size, key), substr(:packed, start, body)
        FROM new
    )
    SELECT pg_notify('ackwire_' || id, '') FROM queue
"""
# The first half of our advisory locks' keys: "ackw".
_LOCKS = 0x61636B77
_SLOWEST_BYTES_PER_SECOND = 2**20
# libpq gives no SQLSTATE for a failed connection.
_HOPELESS = re.compile(
    "authentication failed|no password supplied|pg_hba.conf|does not exist|permission denied"
    "|not permitted to log in|certificate|private key|does not support SSL|invalid .* value"
)
_INSUFFICIENT_PRIVILEGE, _DISK_FULL = "42501", "53100"


@cache
def _translated(sql: str) -> bytes:
    return re.sub(r":(\w+)", r"%(\1)s", Template(sql).substitute(_DIALECT)).encode()


def _connection_parameters(url: Url, options: NetworkOptions) -> dict[str, Any]:
    parameters: dict[str, object] = {
        "host": ",".join(host for host, _ in url.hosts),
        "port": ",".join(str(port or "") for _, port in url.hosts),
        "user": url.username,
        "password": url.password,
        "dbname": url.path,
        "connect_timeout": math.ceil(options.timeout),
        "fallback_application_name": "ackwire",
        "target_session_attrs": "read-write" if len(url.hosts) > 1 else None,
        **url.query,
        "client_encoding": "UTF8",
    }
    register_secret(url.query.get("sslpassword", ""))
    mode = url.query.get("sslmode")
    if options.tls or mode in ("require", "verify-full"):
        tls = options.tls or Tls()
        parameters["sslmode"] = "require"
        if tls.verify:
            trusted = tls.ca_file or url.query.get("sslrootcert")
            parameters["sslmode"] = "verify-ca" if mode == "verify-ca" else "verify-full"
            # The OpenSSL inside psycopg's wheels does not know where this system keeps its own.
            parameters["sslrootcert"] = trusted or ssl.get_default_verify_paths().cafile or "system"
        if tls.cert_file:
            parameters["sslcert"] = tls.cert_file
            parameters["sslkey"] = tls.key_file or tls.cert_file
        if tls.key_password:
            parameters["sslpassword"] = tls.key_password.get_secret_value()
    return {name: str(value) for name, value in parameters.items() if value}


class Postgres(Database):
    def __init__(self, url: Url, options: NetworkOptions) -> None:
        self.name = str(url)
        try:
            conninfo = make_conninfo(**_connection_parameters(url, options))
            self._connection = psycopg.connect(conninfo, autocommit=True)
        except psycopg.Error as error:
            hopeless = isinstance(error, psycopg.ProgrammingError) or _HOPELESS.search(str(error))
            kind = BrokerRefused if hopeless else ConnectionLost
            raise kind(f"{self.name}: {_first_line(error)}") from None
        self._connection.adapters.register_loader("json", TextBinaryLoader)
        self._cursor = self._connection.cursor()
        self._notified = False
        self._connection.add_notify_handler(self._note)
        seconds = min(options.timeout, 3 * options.heartbeat)
        self._watchdog = Watchdog(self._connection.fileno(), seconds)
        try:
            milliseconds = min(math.ceil(seconds * 1000), 2**31 - 1)
            self._script(_SESSION.format(milliseconds=milliseconds))
        except BaseException:
            self.close()
            raise

    def query(self, sql: str, **parameters: Any) -> list[Row]:
        rows = self._run(sql, parameters).fetchall()
        # The cursor would keep a second copy of the bodies until the next statement.
        self._cursor = self._connection.cursor()
        return rows

    def change(self, sql: str, **parameters: Any) -> int:
        return self._run(sql, parameters).rowcount

    def _run(self, sql: str, parameters: dict[str, Any]) -> psycopg.Cursor[Row]:
        if "ids" in parameters:
            parameters["ids"] = "{" + str(list(parameters["ids"]))[1:-1] + "}"
        with self._guarded():
            return self._cursor.execute(_translated(sql), parameters, binary=True)

    def _script(self, sql: str) -> None:
        with self._guarded():
            self._cursor.execute(sql.encode(), prepare=False)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            with self._watchdog:
                yield
        except psycopg.Error as error:
            raise self._explained(error) from None

    def _explained(self, error: psycopg.Error) -> BrokerError:
        if self._watchdog.fired:
            return ConnectionLost(f"{self.name} gave no answer for {self._watchdog.seconds:g} s")
        if error.sqlstate == _DISK_FULL:
            return DiskFull(f"the disk of {self.name} is full")
        # Class 3F: no schema in which this user may create the tables.
        hopeless = (error.sqlstate or "").startswith((_INSUFFICIENT_PRIVILEGE, "3F"))
        return (BrokerRefused if hopeless else ConnectionLost)(f"{self.name}: {_first_line(error)}")

    def _begin(self, queue: int, alone: bool) -> None:
        lock = "pg_advisory_xact_lock" if alone else "pg_advisory_xact_lock_shared"
        self._script(f"BEGIN; SELECT {lock}({_LOCKS}, {queue % 2**31})")

    @contextmanager
    def patience(self, size: int) -> Iterator[None]:
        self._watchdog.extra = size / _SLOWEST_BYTES_PER_SECOND
        try:
            yield
        finally:
            self._watchdog.extra = 0.0

    def has_tables(self) -> bool:
        # Not `to_regclass`: within a transaction, its cache can miss what another has just made.
        return bool(
            self.query(
                """SELECT 1 FROM pg_tables
                WHERE tablename = 'ackwire_format' AND schemaname = ANY(current_schemas(false))"""
            )
        )

    def append(self, queue: int, revision: int, entries: Sequence[Entry]) -> bool:
        # Bodies and keys travel as one binary value, which the server cuts up again.
        records, parts, start = [], [], 1
        for entry in entries:
            record = entry._asdict()
            record["start"] = start
            for name in ("body", "key"):
                if (part := record[name]) is not None:
                    parts.append(part)
                    record[name] = len(part)
                    start += len(part)
            records.append(record)
        with self.patience(start):
            return bool(
                self.change(
                    _APPEND,
                    queue=queue,
                    revision=revision,
                    entries=to_json(records).decode(),
                    packed=b"".join(parts),
                )
            )

    def listen(self, queue: int) -> None:
        self._script(f"LISTEN ackwire_{queue}")

    def announce(self, queue: int) -> None:
        self._script(f"NOTIFY ackwire_{queue}")

    def _note(self, _notification: object) -> None:
        self._notified = True

    def heard(self) -> bool:
        notified, self._notified = self._notified, False
        connection = self._connection.pgconn
        with self._guarded():
            connection.consume_input()
            while connection.notifies():
                notified = True
        return notified

    def wait(self, doorbell: Doorbell, timeout: float) -> bool:
        return self._notified or doorbell.wait(timeout, self._connection)

    def close(self) -> None:
        self._connection.close()
        self._watchdog.close()


def _first_line(error: psycopg.Error) -> str:
    return str(error).strip().partition("\n")[0]
