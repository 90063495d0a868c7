"""Train, save and load the lossless byte-level BPE."""

import json
import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.outputs import recover
from ruqlm_base.sources import Source, check_source, is_hub_id

from .records import LAST_LINE_START, cut, passages

PAD, BOS, EOS, UNK, USER, ASSISTANT = SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>", "<|user|>", "<|assistant|>")
MIN_VOCAB_SIZE = len(SPECIAL_TOKENS) + 256
MAX_VOCAB_SIZE = 1_000_000
_LONGEST_WORD = 128  # characters

# llama.cpp knows this pattern as "qwen35". It keeps combining marks on their letters, which GPT-2's does not.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Vowel signs and Quranic marks. Combining madda and hamza (U+0653 to U+0655) spell letters, so they stay.
DIACRITICS = "[\u0610-\u061a\u064b-\u0652\u0656-\u065f\u0670\u06d6-\u06dc\u06df-\u06e4\u06e7\u06e8\u06ea-\u06ed]"

# A system message has no token of its own: it is the text before the first turn.
CHAT_TEMPLATE = """\
{{- bos_token -}}
{%- for message in messages -%}
    {%- if message['role'] == 'assistant' -%}
        {{- '<|assistant|>' -}}
        {%- generation -%}{{- message['content'] + eos_token -}}{%- endgeneration -%}
    {%- elif message['role'] == 'system' and loop.first -%}
        {{- message['content'] -}}
    {%- else -%}
        {{- '<|user|>' + message['content'] -}}
    {%- endif -%}
{%- endfor -%}
{%- if add_generation_prompt -%}
    {{- '<|assistant|>' -}}
{%- endif -%}"""


class PortableTokenizer(PreTrainedTokenizerFast):
    """The stock tokenizer, except that `save_pretrained` writes files which other tools read too."""

    def _save_pretrained(self, save_directory: Source, file_names: tuple[str, ...], **kwargs: Any) -> tuple[str, ...]:
        _make_portable(Path(file_names[0]), self)
        return super()._save_pretrained(save_directory, file_names, **kwargs)


def check_vocab_size(vocab_size: int) -> None:
    """Refuse a size that no byte-level BPE can have."""
    if not MIN_VOCAB_SIZE <= vocab_size <= MAX_VOCAB_SIZE:
        raise RuqLMError(
            f"the vocabulary size must be from {MIN_VOCAB_SIZE} (the bytes and the special tokens) "
            f"to {MAX_VOCAB_SIZE:,}, not {vocab_size:,}"
        )


def train_tokenizer(
    texts: Iterable[str], vocab_size: int = 8192, strip_diacritics: bool = False
) -> PreTrainedTokenizerFast:
    """Train a byte-level BPE of at most `vocab_size` entries: fewer when the texts run out of repeated pairs.

    Every string decodes back to itself, unless `strip_diacritics` has the tokenizer drop Arabic vowel marks.
    """
    check_vocab_size(vocab_size)
    backend = Tokenizer(models.BPE())
    if strip_diacritics:
        backend.normalizer = normalizers.Replace(Regex(DIACRITICS), "")
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(SPLIT_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        min_frequency=2,
        special_tokens=list(SPECIAL_TOKENS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    pieces = _pieces([texts] if isinstance(texts, str) else texts)
    if (first := next(pieces, None)) is None:
        raise RuqLMError("there is no text to train a tokenizer on")
    backend.train_from_iterator(chain([first], pieces), trainer)
    backend.post_processor = processors.TemplateProcessing(
        single=f"{BOS} $A", pair=f"{BOS} $A {EOS}:1 $B:1", special_tokens=[(BOS, 1), (EOS, 2)]
    )
    return PortableTokenizer(
        tokenizer_object=backend,
        pad_token=PAD,
        bos_token=BOS,
        eos_token=EOS,
        unk_token=UNK,
        extra_special_tokens=[USER, ASSISTANT],
        chat_template=CHAT_TEMPLATE,
        clean_up_tokenization_spaces=False,
        sanitize_control_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
    )


def save_tokenizer(tokenizer: PreTrainedTokenizerFast, folder: Source) -> None:
    """Save any tokenizer as files that transformers, transformers.js and llama.cpp's tools all read."""
    _make_portable(Path(tokenizer.save_pretrained(folder)[0]), tokenizer)


def load_tokenizer(source: Source) -> PreTrainedTokenizerFast:
    """Load the tokenizer in a folder or a Hub repository, without running any code from it."""
    check_source(source)
    if not is_hub_id(source):
        recover(source)
        if not any((Path(source) / name).is_file() for name in ("tokenizer.json", "vocab.json", "tokenizer.model")):
            raise RuqLMError(f"{source} holds no tokenizer; name a folder that has a tokenizer.json")
    try:
        tokenizer = AutoTokenizer.from_pretrained(os.fspath(source), trust_remote_code=False)
        tokenizer("a")  # a setting of the wrong type shows only in use
    except TypeError as error:
        raise RuqLMError(f"{source}: tokenizer_config.json has a value of the wrong type ({error})") from error
    except Exception as error:  # `tokenizers` raises bare Exceptions
        raise RuqLMError(f"{source}: the tokenizer cannot be loaded: {first_line(error)}") from error
    if not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids):
        raise RuqLMError(f"{source} holds no usable tokenizer; it needs a tokenizer.json")
    if tokenizer.eos_token_id is None:
        raise RuqLMError(f"{source}: the tokenizer names no end token; set eos_token in its tokenizer_config.json")
    if type(tokenizer) is PreTrainedTokenizerFast:
        tokenizer.__class__ = PortableTokenizer
    return tokenizer


def strips_diacritics(tokenizer: PreTrainedTokenizerFast) -> bool:
    """Whether a tokenizer was trained with `strip_diacritics`."""
    normalizer = tokenizer.backend_tokenizer.normalizer
    return normalizer is not None and normalizer.normalize_str("a\u0628\u064e") == "a\u0628"


def _pieces(texts: Iterable[str]) -> Iterator[str]:
    """Bound the trainer's memory and time: it holds each text whole, and is quadratic in the length of a word."""
    for text in texts:
        for passage in passages([text]):
            if len(passage.text) > _LONGEST_WORD * (1 + passage.text.count(" ")):
                yield from (piece.text for piece in cut(passage.text, _LONGEST_WORD, LAST_LINE_START))
            else:
                yield passage.text


def _make_portable(config_file: Path, tokenizer: PreTrainedTokenizerFast) -> None:
    config = json.loads(config_file.read_text(encoding="utf-8"))
    if type(tokenizer) in (PreTrainedTokenizerFast, PortableTokenizer):
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    config["clean_up_tokenization_spaces"] = False
    if isinstance(tokenizer.chat_template, str):
        config["chat_template"] = tokenizer.chat_template
    # transformers 4 fails on a list under the new name; both versions read the old one.
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    for how_it_was_loaded in ("is_local", "local_files_only"):
        config.pop(how_it_was_loaded, None)
    config_file.write_text(json.dumps(config, indent=2, sort_keys=True, ensure_ascii=False) + "\n", encoding="utf-8")
