"""From a corpus to a saved tokenizer, and how well it fits text that it has not seen."""

import logging
from dataclasses import dataclass

from transformers import PreTrainedTokenizerFast

from ruqlm_base.outputs import staged_folder
from ruqlm_base.sources import Source

from .corpus import Corpus
from .encoding import encode_prompt
from .reader import Sources
from .tokenizer import check_vocab_size, save_tokenizer, train_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class TokenizerReport:
    """A trained tokenizer, and its counts on the held-out text. A word is what white space separates."""

    tokenizer: PreTrainedTokenizerFast
    tokens: int
    words: int

    @property
    def tokens_per_word(self) -> float:
        return self.tokens / self.words


def build_tokenizer(
    sources: Sources,
    out: Source,
    vocab_size: int = 8192,
    strip_diacritics: bool = False,
    text_field: str | None = None,
    force: bool = False,
) -> TokenizerReport:
    """Train a tokenizer on the training part of a corpus, save it in `out`, and measure it on the held-out part."""
    check_vocab_size(vocab_size)
    corpus = Corpus.from_sources(sources, text_field)
    with staged_folder(out, force) as folder:
        logger.info(f"Training a tokenizer on {corpus.bytes:,} bytes in {corpus.documents:,} document(s)")
        tokenizer = train_tokenizer(corpus.tokenizer_texts(), vocab_size, strip_diacritics)
        save_tokenizer(tokenizer, folder)
    tokens = words = 0
    for record in corpus.records(held_out=True):
        tokens += len(encode_prompt(tokenizer, record.text)) - 1
        words += len(record.text.split())
    return TokenizerReport(tokenizer, tokens, words)
