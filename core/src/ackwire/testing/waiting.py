"""Waiting on a condition, in place of a sleep."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def wait_until(
    condition: Callable[[], T], what: str | Callable[[], str] = "", timeout: float = 30.0
) -> T:
    """Return the condition's first true value, or fail with `what` was being waited for."""
    deadline = time.monotonic() + timeout
    pause = 0.002
    while not (value := condition()):
        if time.monotonic() > deadline:
            wanted = what() if callable(what) else what or "a condition"
            raise AssertionError(f"waited {timeout:g} s in vain for {wanted}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return value
