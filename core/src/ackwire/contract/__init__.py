"""Verbs, parameters, codes and their validation. Pure, and driven by each plugin's tables."""

from ackwire.contract.codes import NORMAL, Code, CoreCode, Response
from ackwire.contract.modes import COMMON_MODES, Mode, Settler
from ackwire.contract.verbs import STOP, STOP_AFTER_BATCH, Action, Effect, Param, Reach, Verb

__all__ = [
    "COMMON_MODES",
    "NORMAL",
    "STOP",
    "STOP_AFTER_BATCH",
    "Action",
    "Code",
    "CoreCode",
    "Effect",
    "Mode",
    "Param",
    "Reach",
    "Response",
    "Settler",
    "Verb",
]
