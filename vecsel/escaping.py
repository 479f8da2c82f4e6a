"""Keeps users' text from acting on whatever shows it."""

import unicodedata

_BIDI_OVERRIDES = frozenset("\u202a\u202b\u202c\u202d\u202e\u2066\u2067\u2068\u2069")


def harmless(text: str) -> str:
    """Return text with anything that a terminal would obey spelled out, but for lines and tabs."""
    return "".join(
        ascii(character)[1:-1]
        if (unicodedata.category(character) in ("Cc", "Cs") and character not in "\n\t")
        or character in _BIDI_OVERRIDES
        else character
        for character in text.replace("\r\n", "\n")
    )


def one_line(text: str) -> str:
    return harmless(" ".join(text.split()))
