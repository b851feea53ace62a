"""Works out, from a plugin's declaration, what there is to test."""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from ackwire.broker import Action, Broker, Code, Effect, Mode, Param, Settler, Verb

# A parameter's unit is not declared, so one of these must give a short delay or a long timeout.
_INTEGERS = (1, 50, 5_000, 5 * 10**9)
_SHORT_SECONDS = 1.0


class Use(NamedTuple):
    """One right way to give a verb."""

    mode: str
    verb: Verb
    params: tuple[object, ...]
    action: Action


def modes(broker: Broker[Any], settler: Settler) -> dict[str, Mode]:
    return {mode.name: mode for mode in broker.modes if mode.settler is settler}


def uses(broker: Broker[Any], settler: Settler, *effects: Effect) -> dict[str, Use]:
    """By test id, one use for each different thing that a verb does in these modes."""
    found: dict[tuple[str, Action], Use] = {}
    for mode in modes(broker, settler):
        for verb in broker.verbs_for(mode):
            for params, action in right_params(verb):
                if action.effect in effects:
                    found.setdefault((verb.name, action), Use(mode, verb, params, action))
    return {
        "-".join([use.mode, use.verb.name[1:], *map(str, use.params)]): use
        for use in found.values()
    }


def right_params(verb: Verb) -> Iterator[tuple[tuple[object, ...], Action]]:
    """The shortest call first, and at most one telling value beside 0 for an integer."""
    defaults = [param.default for param in verb.params]
    if None not in defaults:
        yield (), verb.act(*defaults)
    choices = [_values(verb, position) for position in range(len(verb.params))]
    for params in itertools.product(*choices):
        yield params, verb.act(*params)


def _values(verb: Verb, position: int) -> tuple[object, ...]:
    if verb.params[position].kind is bool:
        return False, True
    values = [_plain(param) for param in verb.params]
    for values[position] in _INTEGERS:
        action = verb.act(*values)
        wait = max(action.delay, action.pause)
        if 0.01 < wait <= _SHORT_SECONDS or (action.confirm > _SHORT_SECONDS and not wait):
            return 0, values[position]
    return (0,)


def _plain(param: Param) -> object:
    return param.kind() if param.default is None else param.default


def wrong_params(verb: Verb) -> Iterator[tuple[tuple[object, ...], Code]]:
    """Every kind of mistake, with the code that it must get."""
    right = tuple(_plain(param) for param in verb.params)
    yield (*right, True), verb.wrong
    for position, param in enumerate(verb.params):
        before, after = right[:position], right[position + 1 :]
        for value in (1, "true") if param.kind is bool else (True, "1", 1.0, 2**63):
            yield (*before, value, *after), verb.wrong
        if param.negative is not None:
            yield (*before, -1, *after), param.negative
        if param.default is None:
            yield before, verb.wrong


def on_a_delivery(broker: Broker[Any], mode: str) -> list[Use]:
    """One use of each verb, but for the stops."""
    firsts = [Use(mode, verb, *next(right_params(verb))) for verb in broker.verbs_for(mode)]
    stops = (Effect.STOP, Effect.STOP_AFTER_BATCH)
    return [use for use in firsts if use.action.effect not in stops]
