"""Suggests what was meant."""

import difflib
from collections.abc import Iterable


def _bare(word: str) -> str:
    return word[:100].lower().replace("_", "").replace("-", "")


def nearest(word: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    by_bare = {_bare(one): one for one in known}
    matches = difflib.get_close_matches(_bare(word), by_bare, n=1, cutoff=cutoff)
    return by_bare[matches[0]] if matches else None


def unknown(what: str, word: str, known: Iterable[str]) -> str:
    choices = list(known)
    if guess := nearest(word, choices):
        return f"unknown {what} {word!r}; did you mean {guess!r}?"
    return f"unknown {what} {word!r}; known: {', '.join(choices) or 'none'}"
