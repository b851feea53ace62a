"""JetStream's verbs and codes."""

from dataclasses import replace

from ackwire.broker import STOP, STOP_AFTER_BATCH, Action, Code, Effect, Param, Verb, leased


class NatsCode(Code):
    ACK_SYNC_FAILED = -24, "*ACK_SYNC failed: settled, no longer ours, or not confirmed in time"
    TIMEOUT_NOT_AN_INTEGER = -25, "the timeout of *ACK_SYNC must be an integer"
    TIMEOUT_NEGATIVE = -26, "the timeout of *ACK_SYNC must not be negative"


TERM = replace(leased.TERM, summary="never deliver again", action=Action(Effect.DISCARD))
ACK_SYNC = Verb(
    "*ACK_SYNC",
    "acknowledge and wait for the server; 0 does not wait",
    lambda timeout_ns: Action(Effect.ACK, confirm=timeout_ns / 1e9),
    (Param("timeout_ns", int, negative=NatsCode.TIMEOUT_NEGATIVE),),
    wrong=NatsCode.TIMEOUT_NOT_AN_INTEGER,
    failed=NatsCode.ACK_SYNC_FAILED,
)
VERBS = (leased.ACK, leased.NACK, TERM, leased.IN_PROGRESS, ACK_SYNC, STOP, STOP_AFTER_BATCH)
CUMULATIVE = (leased.ACK, leased.NACK, ACK_SYNC)
"""Under `ack_policy = "all"`."""
