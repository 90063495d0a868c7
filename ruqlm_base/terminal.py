"""Keep users' text and a model's output from acting on a terminal."""

import re

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spell out every control character but the tab and the line break, so that none starts an escape sequence."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)
