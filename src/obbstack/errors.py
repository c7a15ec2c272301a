"""The errors that users see as one message, without a traceback."""

import difflib
from collections.abc import Iterable


class ObbstackError(Exception):
    """A failure whose message says all that a user needs."""


class InputError(ObbstackError, ValueError):
    """A file, table or setting that cannot be used."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence naming the choice nearest to a mistyped word, or else the choices."""
    by_lower = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), by_lower, n=1):
        return f"Did you mean '{by_lower[near[0]]}'?"
    return f"Choose from: {some(by_lower.values(), 20)}."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def some(names: Iterable[str], most: int = 5) -> str:
    """List the first few names and count the rest."""
    listed = list(names)
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest
