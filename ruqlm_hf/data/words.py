"""Encode many texts at once, as int32 bytes that join without copying into arrays."""

import json
import re
from array import array
from itertools import chain

from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast

from .tokenizer import DIACRITICS, build_pre_tokenizer

_WORD_START = re.compile(r" (?=\S)")
_MAX_REMEMBERED = 8_000_000  # characters, which take about 200 MB


class TextEncoder:
    """Gives the ids that `tokenizer.encode` gives, with no special token added or recognised.

    Our split pattern starts afresh at a space before a word, so each distinct word is encoded only once. Splitting and
    looking up is several times quicker than the pattern. Other tokenizers get each text whole.
    """

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        self.backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        self.backend.no_truncation()
        self.backend.no_padding()
        self.backend.encode_special_tokens = True
        self.description = self.backend.to_str()
        settings = json.loads(self.description)
        self._strips = settings["normalizer"] == {"type": "Replace", "pattern": {"Regex": DIACRITICS}, "content": ""}
        self._by_word = (
            settings["pre_tokenizer"] == json.loads(build_pre_tokenizer().__getstate__())
            and (settings["normalizer"] is None or self._strips)
            and all(token["special"] for token in settings["added_tokens"])
        )
        self._openers: dict[str, bytes] = {}  # the words that start a text
        self._words: dict[str, bytes] = {}  # the words that follow a space
        self._remembered = 0

    def normalise(self, text: str) -> str:
        """The text that the tokens spell: without its diacritics, if the tokenizer drops them."""
        return re.sub(DIACRITICS, "", text) if self._strips else text

    def encode(self, texts: list[str]) -> list[bytes]:
        """The ids of each text, which has been through `normalise`."""
        if not self._by_word:
            return self._encode(texts)
        if self._remembered > _MAX_REMEMBERED:
            self._openers, self._words, self._remembered = {}, {}, 0
        split = list(map(_WORD_START.split, texts))
        openers = [words.pop(0) for words in split]
        self._learn(self._openers, set(openers), "")
        self._learn(self._words, set(chain.from_iterable(split)), " ")
        ids_of = self._words.__getitem__
        return [self._openers[first] + b"".join(map(ids_of, rest)) for first, rest in zip(openers, split, strict=True)]

    def _learn(self, known: dict[str, bytes], words: set[str], prefix: str) -> None:
        new = list(words.difference(known))
        known.update(zip(new, self._encode([prefix + word for word in new]), strict=True))
        self._remembered += sum(map(len, new))

    def _encode(self, texts: list[str]) -> list[bytes]:
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [array("i", encoding.ids).tobytes() for encoding in encodings]
