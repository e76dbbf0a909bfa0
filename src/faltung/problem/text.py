"""Showing text that came from a user's file."""

import unicodedata

_JOINERS = "\u200c\u200d"  # some scripts and emoji are spelled with them


def plain(text: str) -> str:
    """On one line, with an escape for each character that would act on a terminal or a log."""
    return text if text.isprintable() else "".join(map(_shown, text))


def _shown(character: str) -> str:
    acts = unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
    return repr(character)[1:-1] if acts and character not in _JOINERS else character
