"""How varied some texts are: small models that score well can still write the same few words over and over."""

from collections.abc import Sequence

_SEGMENT = 100


def type_token_ratio(texts: Sequence[str]) -> float:
    """Distinct words over words, averaged over stretches of 100 words, as a longer text always scores lower."""
    words = [word for text in texts for word in text.split()]
    segments = [words[start : start + _SEGMENT] for start in range(0, len(words) - _SEGMENT + 1, _SEGMENT)] or [words]
    return sum(len(set(segment)) for segment in segments) / max(sum(map(len, segments)), 1)


def repeated_rate(texts: Sequence[str], length: int = 5) -> float:
    """The share of word n-grams that have already occurred in the same text."""
    grams = [list(zip(*(text.split()[start:] for start in range(length)), strict=False)) for text in texts]
    return sum(len(found) - len(set(found)) for found in grams) / max(sum(map(len, grams)), 1)
