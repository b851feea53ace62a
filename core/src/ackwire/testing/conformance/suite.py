"""The cases. Each runs the real runtime on the plugin, and asks the author's client what it did."""

import asyncio
import json
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any, ClassVar, TypeVar

import pytest
from click.testing import CliRunner

import ackwire
from ackwire.broker import (
    API_VERSION,
    KEY_HEADER,
    Acks,
    CoreCode,
    Effect,
    Message,
    Mode,
    Outgoing,
    Reach,
    Settler,
    text_or_bytes,
    to_bytes,
)
from ackwire.cli import build_cli
from ackwire.testing.conformance import cases
from ackwire.testing.conformance.cases import Use
from ackwire.testing.conformance.client import Client
from ackwire.testing.conformance.probe import NAME, Probe
from ackwire.testing.declaration import acknowledges

Test = TypeVar("Test", bound=Callable[..., None])
QUICK_RETRY = {"attempts": 2, "delay": 0.01}
EARLIER, TARGET, LATER = THREE = b"earlier", b"target", b"later"


def given(rule: Callable[[type[Client]], object]) -> Callable[[Test], Test]:
    """Collect the test only if the rule gives something true. A mapping gives its `case`s."""

    def mark(test: Test) -> Test:
        vars(test)["rule"] = rule
        return test

    return mark


def for_verbs(*effects: Effect, settler: Settler = Settler.MANUAL) -> Callable[[Test], Test]:
    return given(lambda client: cases.uses(client.declared(), settler, *effects))


def for_modes(settler: Settler) -> Callable[[Test], Test]:
    return given(lambda client: _acknowledges(client) and cases.modes(client.declared(), settler))


def _acknowledges(client: type[Client]) -> bool:
    return acknowledges(client.declared())


def _publishes(client: type[Client]) -> bool:
    return type(client.declared()).producer is not ackwire.Broker.producer


def numbered(count: int) -> list[bytes]:
    return [b"%d" % number for number in range(count)]


def fail(message: Message) -> None:
    raise ValueError("no good")


def headers_of(message: Outgoing) -> dict[str, Any]:
    return {name: text_or_bytes(value) for name, value in message.headers}


class Conformance:
    """Subclass it as `TestSomething` and set `client_type`. Only cases that apply are collected."""

    client_type: ClassVar[type[Client]]

    def __init_subclass__(cls) -> None:
        for name, test in vars(Conformance).items():
            if hasattr(test, "rule") and hasattr(cls, "client_type") and name not in vars(cls):
                setattr(cls, name, test if test.rule(cls.client_type) else None)

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if hasattr(metafunc.function, "rule") and "case" in metafunc.fixturenames:
            found = metafunc.function.rule(self.client_type)
            metafunc.parametrize("case", found.values(), ids=list(found))

    @pytest.fixture
    def client(self, tmp_path: Path) -> Iterator[Client]:
        """Override it where the client needs more than a folder, such as a running server."""
        client = self.client_type(tmp_path)
        client.open()
        yield client
        client.close()

    @pytest.fixture(autouse=True)
    def _in_the_folder(self, tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
        monkeypatch.chdir(tmp_path)

    def test_the_declaration_is_well_formed(self) -> None:
        broker = self.client_type.declared()
        names = [verb.name for verb in broker.verbs]
        assert broker.api_version == API_VERSION
        assert "*STOP" in names
        assert names == [f"*{name[1:].upper()}" for name in dict.fromkeys(names)]
        assert all(code <= -20 and code.meaning for code in broker.codes())
        assert "on_success" in cases.modes(broker, Settler.ON_SUCCESS)
        for mode in broker.modes:
            assert {verb.name for verb in broker.verbs_for(mode.name)} <= set(names)

    # Receiving.

    def test_messages_come_once_and_in_order(self, client: Client) -> None:
        bodies = numbered(300)
        with Probe(client, *bodies, concurrency=1) as probe:
            probe.until_ended(len(bodies))
            client.publish(b"to an idle subscriber")
            probe.until_ended(len(bodies) + 1)
        assert probe.bodies == [*bodies, b"to an idle subscriber"]
        facts = {(each.source, each.attempt, each.redelivered) for each in probe.calls}
        assert facts == {(client.source, 1, False)}
        assert probe.errors == []
        client.expect_held(0)

    def test_bodies_keys_and_headers_arrive_intact(self, client: Client) -> None:
        sent = _samples(client, client.source)
        with Probe(client, *sent, concurrency=1) as probe:
            probe.until_ended(len(sent))
        _assert_same([Outgoing.copy_of(message, client.source) for message in probe.calls], sent)
        assert all(isinstance(message.meta, Mapping) for message in probe.calls)

    def test_a_small_window_and_a_pause_hold_nothing_back_for_good(self, client: Client) -> None:
        bodies = numbered(30)
        with Probe(client, *bodies[:15], prefetch=4, concurrency=1) as probe:
            probe.until_ended(15)
            probe.app.pause(NAME)
            probe.until(lambda: probe.status.state == "paused", "the pause")
            client.publish(*bodies[15:])
            probe.app.resume(NAME)
            probe.until_ended(len(bodies))
        assert sorted(probe.bodies) == sorted(bodies)
        client.expect_held(0)

    def test_a_batch_handler_gets_everything(self, client: Client) -> None:
        bodies = numbered(50)
        seen: list[Message] = []
        handler = SimpleNamespace(on_batch=lambda messages: seen.extend(messages))
        with Probe(client, *bodies, handler=handler, batch={"size": 20}, concurrency=1) as probe:
            probe.until(lambda: len(seen) >= len(bodies), "every batch")
        assert [message.body for message in seen] == bodies
        client.expect_held(0)

    @given(lambda client: client.has_keys)
    def test_concurrent_calls_keep_each_key_in_order(self, client: Client) -> None:
        sent = [Outgoing(client.source, n, key=f"k{n % 7}") for n in range(100)]
        with Probe(
            client,
            *sent,
            act=lambda message: time.sleep(message.json() % 3 / 1000),
            concurrency=8,
            order_by="key",
        ) as probe:
            probe.until_ended(len(sent))
        for key in range(7):
            numbers = [message.json() for message in probe.ended if message.key == f"k{key}"]
            assert numbers == list(range(key, 100, 7))
        client.expect_held(0)

    # Modes.

    @for_modes(Settler.ON_SUCCESS)
    def test_nothing_is_acknowledged_before_its_call_succeeds(
        self, client: Client, case: Mode
    ) -> None:
        retry = QUICK_RETRY | {"then": "stop"}
        with Probe(client, *THREE, act=fail, ack=case.name, retry=retry, may_fail=True) as probe:
            assert probe.app.wait(client.timeout)
        assert probe.app.failed
        _expect_again(client, *THREE)

    @for_modes(Settler.MANUAL)
    def test_a_message_can_be_settled_later_and_the_unanswered_come_again(
        self, client: Client, case: Mode
    ) -> None:
        with Probe(client, *THREE, ack=case.name, concurrency=1) as probe:
            probe.until_ended(3)
            assert probe.calls[0].ack() == 0
        again = _expect_again(client, TARGET, LATER)
        assert [each.id for each in again] == [each.id for each in probe.calls[1:]]

    @for_modes(Settler.ON_RECEIPT)
    def test_on_receipt_verbs_change_nothing(self, client: Client, case: Mode) -> None:
        uses = cases.on_a_delivery(client.declared(), case.name)
        settling = [use for use in uses if use.action.effect is not Effect.RENEW]
        codes: list[int] = []

        def act(message: Message) -> None:
            codes.extend(message.respond(use.verb.name, *use.params) for use in settling)

        with Probe(client, *THREE, act=act, ack=case.name, concurrency=1) as probe:
            probe.until_ended(3)
        assert probe.bodies == list(THREE)
        assert codes == [0] * 3 * len(settling)
        assert not any(each.applied for each in probe.responses if each.verb != "*ACK")
        assert probe.errors == []
        client.expect_held(0)

    # Verbs. Each is given to the second of three messages, and the others get no answer.

    @for_verbs(Effect.ACK, Effect.DISCARD, Effect.DEAD_LETTER)
    def test_a_settling_verb_ends_what_it_covers_and_no_more(
        self, client: Client, case: Use
    ) -> None:
        with _answering(client, case) as probe:
            probe.until_ended(3)
        covered = _covered(probe, case)
        if case.action.effect is Effect.DEAD_LETTER and client.declared().stores:
            assert [letter.body for letter in client.dead_letters()] == covered
        if EARLIER not in covered and probe.calls[1].stream.acks is not Acks.ANY_ORDER:
            covered = []
        assert probe.bodies == list(THREE)
        _expect_again(client, *(body for body in THREE if body not in covered))

    @for_verbs(Effect.REQUEUE, Effect.REDELIVER)
    def test_a_refusal_brings_back_what_it_covers_and_no_more(
        self, client: Client, case: Use
    ) -> None:
        times: list[float] = []
        with _answering(client, case, times) as probe:
            probe.until_ended(2)
            expected = sorted([*THREE, *_covered(probe, case)])
            probe.until_ended(len(expected))
        assert sorted(probe.bodies) == expected
        # The broker's clock may be coarser than ours.
        assert times[1] - times[0] >= max(case.action.delay, case.action.pause) - 0.01
        if case.action.effect is Effect.REQUEUE and client.flags_redelivery:
            assert [each.redelivered for each in probe.calls if each.body == TARGET][1]
        client.expect_held(3)

    @for_verbs(Effect.RENEW)
    def test_a_renewal_settles_nothing(self, client: Client, case: Use) -> None:
        with _answering(client, case) as probe:
            probe.until_ended(3)
        assert probe.bodies == list(THREE)
        client.expect_held(3)

    @for_verbs(Effect.STOP, Effect.STOP_AFTER_BATCH, settler=Settler.ON_SUCCESS)
    def test_a_stop_gives_the_rest_back(self, client: Client, case: Use) -> None:
        bodies = numbered(20)

        def act(message: Message) -> None:
            if message.body == bodies[0]:
                assert message.respond(case.verb.name, *case.params) == 0

        with Probe(client, *bodies, act=act, ack=case.mode, concurrency=1) as probe:
            assert probe.app.wait(client.timeout)
        handled = len(probe.calls)
        assert probe.bodies == bodies[:handled]
        assert probe.errors == []
        if not _acknowledges(type(client)):
            assert handled == probe.status.received
            return
        if case.action.effect is Effect.STOP:
            assert handled == 1
        else:
            assert [each.last_polled for each in probe.calls] == [False] * (handled - 1) + [True]
        _expect_again(client, *bodies[handled:])

    def test_a_wrong_verb_or_parameter_gets_its_code_and_does_nothing(self, client: Client) -> None:
        broker = client.declared()
        mode = next(iter(cases.modes(broker, Settler.MANUAL)), "on_success")
        mode = mode if acknowledges(broker) else "on_success"
        verbs = list(broker.verbs_for(mode))
        expected: dict[tuple[str, str], int] = {}
        found: dict[tuple[str, str], int] = {}
        lacking = {"*NO_SUCH_VERB", "*ACK", *(verb.name for verb in broker.verbs)}
        lacking -= {verb.name for verb in verbs}
        mistakes = [(verb.name, *wrong) for verb in verbs for wrong in cases.wrong_params(verb)]
        mistakes += [(name, (), CoreCode.UNKNOWN_VERB) for name in lacking]

        def act(message: Message) -> None:
            if message.body == EARLIER:
                for name, params, code in mistakes:
                    expected[name, repr(params)] = code
                    found[name, repr(params)] = message.respond(name, *params)
            if acknowledges(broker):
                assert message.ack() == 0

        with Probe(client, *THREE, act=act, ack=mode, concurrency=1) as probe:
            probe.until_ended(3)
        assert found == expected
        assert probe.bodies == list(THREE)
        assert probe.errors == []
        client.expect_held(0)

    @given(_acknowledges)
    def test_a_verb_on_a_settled_message_fails(self, client: Client) -> None:
        with Probe(client, EARLIER, ack="manual") as probe:
            probe.until_ended(1)
            assert probe.calls[0].ack() == 0
            _assert_every_verb_fails(client, probe.calls[0])
            client.publish(LATER)
            probe.until_ended(2)
        assert probe.bodies == [EARLIER, LATER]
        assert probe.status.reconnects == 0
        client.expect_held(1)

    @given(lambda client: _acknowledges(client) and client.revoke is not Client.revoke)
    def test_a_verb_on_a_stale_delivery_fails(self, client: Client) -> None:
        with Probe(client, TARGET, ack="manual", hasty=True) as probe:
            probe.until_ended(1)
            client.revoke()
            probe.until_ended(2)
            _assert_every_verb_fails(client, probe.calls[0])
        assert set(probe.bodies) == {TARGET}
        assert probe.calls[1].redelivered or not client.flags_redelivery
        client.expect_held(1)

    @given(
        lambda client: (
            client.patience and cases.uses(client.declared(), Settler.MANUAL, Effect.RENEW)
        )
    )
    def test_leases_are_renewed_for_running_and_buffered_messages(self, client: Client) -> None:
        release = threading.Event()
        with Probe(
            client, *THREE, act=lambda _: release.wait(), hasty=True, concurrency=1
        ) as first:
            try:
                first.until(lambda: first.calls, "the first call")
                with Probe(client, hasty=True) as rival:
                    time.sleep(client.patience + 1)
            finally:
                release.set()
            first.until_ended(3 - len(rival.calls))
        assert sorted(first.bodies + rival.bodies) == sorted(THREE)
        assert first.errors == []
        client.expect_held(0)

    # Failures.

    @given(lambda client: _publishes(client) and client.declared().stores)
    def test_a_dead_letter_keeps_the_message_and_its_cause(self, client: Client) -> None:
        sent = _samples(client, client.source)
        with Probe(client, *sent, act=fail, retry=QUICK_RETRY, concurrency=1) as probe:
            probe.until(lambda: probe.status.dead_letters == len(sent), "the dead letters")
        letters = sorted(client.dead_letters(), key=_identity)
        _assert_same(letters, sorted(sent, key=_identity))
        for headers in map(headers_of, letters if client.has_headers else []):
            assert headers["ackwire-source"] == client.source
            assert "no good" in headers["ackwire-error"]
            assert int(headers["ackwire-attempts"]) == 2
        client.expect_held(0)

    @given(_publishes)
    def test_dead_letters_can_be_listed_and_replayed(self, client: Client) -> None:
        config = _write_config(client)
        bodies = [b"first-letter", b"second-letter"]
        with Probe(client, *bodies, act=fail, retry={"attempts": 1}) as probe:
            probe.until(lambda: probe.status.dead_letters == 2, "the dead letters")
        listed = _dead(config, "list")
        assert [listed.count(body.decode()) for body in bodies] == [1, 1]
        with Probe(client) as probe:
            probe.until_connected()
            _dead(config, "replay", *(["--all-groups"] if client.declared().fans_out else []))
            probe.until_ended(2)
        assert sorted(probe.bodies) == bodies
        assert "-letter" not in _dead(config, "list")
        client.expect_held(0)

    @given(lambda client: client.declared().rejects)
    def test_the_last_attempt_can_end_in_a_rejection(self, client: Client) -> None:
        with Probe(client, TARGET, act=fail, retry=QUICK_RETRY | {"then": "reject"}) as probe:
            probe.until(lambda: len(probe.calls) == 2 and not probe.status.in_flight, "the end")
        assert probe.status.dead_letters == 0
        client.expect_held(0)

    # Publishing.

    @given(_publishes)
    def test_a_publisher_delivers_intact_and_in_order(self, client: Client) -> None:
        destination = client.destination("out")
        client.create(destination)
        sent = _samples(client, destination) + [Outgoing(destination, n) for n in range(200)]
        with ackwire.Publisher(client.url, client.options) as publisher:
            publisher.publish_many(sent)
            publisher.publish(destination, b"alone")
        _assert_same(
            client.expect_at(destination, len(sent) + 1), [*sent, Outgoing(destination, b"alone")]
        )

    @given(_publishes)
    def test_an_event_loop_publishes_intact_and_in_order(self, client: Client) -> None:
        destination = client.destination("out")
        client.create(destination)
        sent = _samples(client, destination) + [Outgoing(destination, n) for n in range(30)]

        async def publish(publisher: ackwire.Publisher) -> None:
            for message in sent[:-20]:
                await publisher.apublish_many([message])
            calls = [asyncio.create_task(publisher.apublish_many([one])) for one in sent[-20:-1]]
            await asyncio.sleep(0)
            # This blocks the loop, which has begun the first of those.
            publisher.publish_many(sent[-1:])
            await asyncio.gather(*calls)

        with ackwire.Publisher(client.url, client.options) as publisher:
            asyncio.run(publish(publisher))
        _assert_same(client.expect_at(destination, len(sent)), sent)

    @given(_publishes)
    def test_forward_moves_each_message_whole(self, client: Client) -> None:
        destination = client.destination("out")
        client.create(destination)
        sent = _samples(client, client.source)
        forward = {"url": client.url, "destination": destination, "options": client.options}
        with Probe(client, *sent, forward=forward, concurrency=1):
            moved = client.expect_at(destination, len(sent))
        _assert_same(moved, sent)
        client.expect_held(0)


def _samples(client: Client, destination: str) -> list[Outgoing]:
    """A message of each kind that the broker can carry."""
    samples = [Outgoing(destination, body) for body in (b"", bytes(range(256)), "é\r\n\0 ")]
    if client.has_null_bodies:
        samples.append(Outgoing(destination, None))
    if client.has_keys:
        samples.append(Outgoing(destination, b"keyed", key="clé 1"))
    headers: dict[str, list[tuple[str, Any]]] = {
        "has_headers": [("x-colour", "grün: 1\\2"), ("X-Case", "Kept"), ("x-empty", "")],
        "has_binary_headers": [("x-binary", b"\xff\xfe")],
        "has_null_headers": [("x-null", None)],
        "has_repeated_headers": [("x-twice", "first"), ("x-twice", "last")],
    }
    return samples + [
        Outgoing(destination, flag, headers=items)
        for flag, items in headers.items()
        if getattr(client, flag)
    ]


def _identity(message: Outgoing) -> tuple[bytes, bool]:
    return message.body, message.is_null


def _assert_same(found: list[Outgoing], sent: list[Outgoing]) -> None:
    """A broker may add headers of its own."""
    assert list(map(_identity, found)) == list(map(_identity, sent))
    for copy, original in zip(found, sent, strict=True):
        headers, wanted = headers_of(copy), headers_of(original)
        key = to_bytes(headers[KEY_HEADER]) if KEY_HEADER in headers else copy.key
        assert key == original.key
        assert {name: headers.get(name, "is missing") for name in wanted} == wanted


def _answering(client: Client, use: Use, times: list[float] | None = None) -> Probe:
    """Gives the verb to the first delivery of `TARGET`. `times` gets when each one came."""
    seen = [] if times is None else times

    def act(message: Message) -> None:
        if message.body == TARGET:
            seen.append(time.monotonic())
            if len(seen) == 1:
                assert message.respond(use.verb.name, *use.params) == 0

    retry = {"attempts": 3, "delay": 0.01}
    return Probe(client, *THREE, act=act, ack=use.mode, concurrency=1, retry=retry)


def _covered(probe: Probe, use: Use) -> list[bytes]:
    assert probe.errors == []
    reach = use.action.reach
    if reach is Reach.FETCH and use.action.effect is not Effect.ACK:
        return [TARGET] if probe.calls[0].last_polled else [EARLIER, TARGET]
    return [TARGET] if reach is Reach.ONE else [EARLIER, TARGET]


def _expect_again(client: Client, *bodies: bytes) -> list[Message]:
    """The broker holds just these, and gives them to the next subscriber. Returned in order."""
    client.expect_held(len(bodies))
    if not bodies:
        return []
    with Probe(client, concurrency=1) as probe:
        probe.until_ended(len(bodies))
    assert sorted(probe.bodies) == sorted(bodies)
    return sorted(probe.calls, key=lambda message: bodies.index(message.body))


def _assert_every_verb_fails(client: Client, message: Message) -> None:
    for use in cases.on_a_delivery(client.declared(), "manual"):
        assert message.respond(use.verb.name, *use.params) == use.verb.failed, use.verb.name


def _write_config(client: Client) -> Path:
    def toml(value: object) -> str:
        if isinstance(value, Mapping):
            return f"{{{', '.join(f'{toml(key)} = {toml(each)}' for key, each in value.items())}}}"
        return json.dumps(value, default=str)

    (client.folder / "conformance_handler.py").write_text("def on_message(): pass\n")
    config = client.folder / "ackwire.toml"
    table = client.subscriber(handler="conformance_handler")
    config.write_text(f"subscribers.{NAME} = {toml(table)}\n")
    return config


def _dead(config: Path, command: str, *flags: str) -> str:
    arguments = ["dead", command, NAME, "--config", str(config), *flags]
    result = CliRunner().invoke(build_cli(), arguments, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout
