"""Checks a table with pydantic, and says what is wrong in one line."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, TypeAdapter, ValidationError

from ackwire.errors import ConfigError
from ackwire.spelling import unknown

T = TypeVar("T")


def validated(kind: type[T], data: Any, where: str, folder: Path) -> T:
    """`where` is the table's dotted name in the file."""
    # An extension's annotation may have no hash, and is checked only once anyway.
    build: Callable[[Any], TypeAdapter[T]] = _adapter if isinstance(kind, type) else TypeAdapter
    try:
        return build(kind).validate_python(data, context={"folder": folder})
    except ValidationError as error:
        faults = [(_keys(fault["loc"], data, fault["type"]), fault) for fault in error.errors()]
    # A misspelt key also makes the right one missing; of a union's tries, the deepest is meant.
    keys, fault = max(faults, key=lambda one: (one[1]["type"] == "extra_forbidden", len(one[0])))
    if fault["type"] == "extra_forbidden":
        *keys, key = keys
        problem = unknown("key", key, _known_keys(kind, keys))
    elif fault["type"] == "missing":
        problem = "is required"
    else:
        problem = fault["msg"].removeprefix("Value error, ").replace("Input should", "must")
        if fault["type"] == "literal_error" and isinstance(fault["input"], str):
            problem += f", not {fault['input']!r}"
        elif fault["type"] in ("model_type", "dict_type"):
            problem = "must be a table"
        elif fault["type"] in ("string_too_short", "too_short"):
            problem = "must not be empty"
    raise ConfigError(f"{'.'.join([where, *keys])}: {problem}")


@functools.lru_cache(maxsize=64)
def _adapter(kind: Any) -> TypeAdapter[Any]:
    """Building one takes milliseconds. It is built here, since threads may share it."""
    adapter = TypeAdapter(kind)
    adapter.rebuild()
    return adapter


def _keys(location: Sequence[str | int], data: Any, fault: str) -> list[str]:
    """The user's keys alone, without the names of union members."""
    keys = []
    for step in location:
        in_table = isinstance(data, dict) and step in data
        if in_table or (isinstance(data, list) and isinstance(step, int)):
            keys.append(str(step))
            data = data[step]
    return [*keys, str(location[-1])] if fault == "missing" else keys


def _known_keys(kind: Any, keys: Sequence[str]) -> list[str]:
    models = list(_models(kind))
    for key in keys:
        fields = [model.model_fields[key] for model in models if key in model.model_fields]
        models = [one for field in fields for one in _models(field.annotation)] or models
    return [field.alias or name for model in models for name, field in model.model_fields.items()]


def _models(kind: Any) -> Iterator[type[BaseModel]]:
    if isinstance(kind, type) and issubclass(kind, BaseModel):
        yield kind
    for argument in get_args(kind):
        yield from _models(argument)
