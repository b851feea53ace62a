"""Keeps passwords out of errors, logs and status reports."""

import re

_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,256}:)\S{1,1024}(?=@)")
# Masking a shorter secret would blank out ordinary words, and so give it away.
_SHORTEST_MASKED = 6
_known: tuple[str, ...] = ()


def register_secret(secret: str) -> None:
    """Have `redact` mask this text from now on."""
    global _known
    if len(secret) >= _SHORTEST_MASKED and secret not in _known:
        _known = tuple(sorted((*_known, secret), key=len, reverse=True))


def redact(text: str) -> str:
    """Mask registered secrets and the password of any URL."""
    for secret in _known:
        # A plain word, such as "postgres", is left alone inside a longer one.
        text = re.sub(rf"\b{secret}\b" if secret.isalpha() else re.escape(secret), "***", text)
    return _URL_PASSWORD.sub(r"\1***", text)
