"""RabbitMQ's verbs and codes."""

from ackwire.broker import STOP, Action, Code, Effect, Param, Reach, Verb


class RabbitCode(Code):
    WRONG_ACK_OR_REJECT_PARAMETER = -20, "*ACK or *REJECT got a wrong, missing or surplus parameter"
    WRONG_NACK_PARAMETER = -21, "*NACK got a wrong or surplus parameter"
    ACK_FAILED = -22, "*ACK failed: the message is settled, or its channel is gone"
    NACK_FAILED = -23, "*NACK failed: the message is settled, or its channel is gone"
    REJECT_FAILED = -24, "*REJECT failed: the message is settled, or its channel is gone"


def _reach(multiple: bool) -> Reach:
    return Reach.STREAM if multiple else Reach.ONE


def _refusal(multiple: bool, requeue: bool) -> Action:
    return Action(Effect.REQUEUE if requeue else Effect.DISCARD, _reach(multiple))


_MULTIPLE = Param("multiple", bool, False)

VERBS = (
    Verb(
        "*ACK",
        "acknowledge; with `multiple`, the earlier unanswered messages too",
        lambda multiple: Action(Effect.ACK, _reach(multiple)),
        (_MULTIPLE,),
        wrong=RabbitCode.WRONG_ACK_OR_REJECT_PARAMETER,
        failed=RabbitCode.ACK_FAILED,
    ),
    Verb(
        "*NACK",
        "back to the queue; without `requeue`, to the queue's dead-letter exchange or nowhere",
        _refusal,
        (_MULTIPLE, Param("requeue", bool, True)),
        wrong=RabbitCode.WRONG_NACK_PARAMETER,
        failed=RabbitCode.NACK_FAILED,
    ),
    Verb(
        "*REJECT",
        "refuse this one message, as `*NACK` does",
        lambda requeue: _refusal(False, requeue),
        (Param("requeue", bool),),
        wrong=RabbitCode.WRONG_ACK_OR_REJECT_PARAMETER,
        failed=RabbitCode.REJECT_FAILED,
    ),
    STOP,
)
