"""Describe a tokenizer to llama.cpp, which takes a vocabulary, merges and the name of a built-in way to split text."""

import json
from typing import TYPE_CHECKING, Any

from tokenizers.pre_tokenizers import ByteLevel
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError

from ..data.tokenizer import SPLIT_PATTERN
from .tokenizer import template_ids

if TYPE_CHECKING:
    from gguf import GGUFWriter

_LETTERS_ALONE = SPLIT_PATTERN.replace(r"[\p{L}\p{M}]+", r"\p{L}+").replace(r"\p{M}", "")
# The steps of a pre-tokenizer, and the name under which llama.cpp has the same ones.
_SPLITTERS = {
    (SPLIT_PATTERN, "bytes"): "qwen35",
    (_LETTERS_ALONE, "bytes"): "qwen2",
    (_LETTERS_ALONE.replace(r"|\p{N}|", r"|\p{N}{1,3}|"), "bytes"): "llama-bpe",
    ("GPT-2's pattern",): "gpt-2",
    ("single digits", "GPT-2's pattern"): "smollm",
}


def add_vocabulary(writer: "GGUFWriter", model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> None:
    """Add the tokenizer and its chat template, or refuse one that llama.cpp would apply differently."""
    from gguf import TokenType

    stored = json.loads(tokenizer.backend_tokenizer.to_str())
    before, after = template_ids(tokenizer)
    splitter = _SPLITTERS.get(_steps(stored["pre_tokenizer"]))
    obstacle = _obstacle(stored, splitter)
    if before not in ([], [tokenizer.bos_token_id]) or after:
        obstacle = obstacle or "adds other tokens to a text than one BOS"
    if obstacle:
        raise RuqLMError(f"the tokenizer {obstacle}, which llama.cpp can't reproduce; use --format onnx or stock")

    entries = [(f"[PAD{index}]", TokenType.UNUSED) for index in range(model.config.vocab_size)]
    for token, index in stored["model"]["vocab"].items():
        entries[index] = (token, TokenType.NORMAL)
    for added in stored["added_tokens"]:
        entries[added["id"]] = (added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(str(splitter))
    writer.add_token_list([token for token, _ in entries])
    writer.add_token_types([int(kind) for _, kind in entries])
    writer.add_token_merges([" ".join(pair) for pair in stored["model"]["merges"]])

    ends = model.generation_config.eos_token_id
    ends = ends if isinstance(ends, list) else [ends]
    if len(ends) > 3:
        raise RuqLMError(f"the model stops at {len(ends)} different tokens, and GGUF has room for three")
    for add, token in zip((writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id), ends):  # noqa: B905
        add(token)
    # Left unset, llama.cpp takes id 11 for the BOS.
    writer.add_bos_token_id(ends[0] if tokenizer.bos_token_id is None else tokenizer.bos_token_id)
    for add, token in (
        (writer.add_pad_token_id, tokenizer.pad_token_id),
        (writer.add_unk_token_id, tokenizer.unk_token_id),
    ):
        if token is not None:
            add(token)
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(False)
    if tokenizer.chat_template:
        writer.add_chat_template(tokenizer.get_chat_template())


def _steps(step: dict[str, Any] | None) -> tuple[str, ...]:
    match step:
        case None:
            return ()
        case {"type": "Sequence", "pretokenizers": parts}:
            return tuple(name for part in parts for name in _steps(part))
        case {"type": "ByteLevel", "add_prefix_space": True}:
            return ("a leading space",)
        case {"type": "ByteLevel", "use_regex": splits}:
            return ("GPT-2's pattern" if splits else "bytes",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
        case {"type": "Digits", "individual_digits": True}:
            return ("single digits",)
    return (step["type"],)


def _obstacle(stored: dict[str, Any], splitter: str | None) -> str | None:
    bpe, steps, normalizer = stored["model"], _steps(stored["pre_tokenizer"]), stored["normalizer"]
    if bpe["type"] != "BPE" or bpe["byte_fallback"] or not bpe["merges"]:
        return "is not a byte-level BPE with merges"
    if normalizer and normalizer.get("normalizers") != []:
        return f"has a normaliser ({normalizer['type']}) that changes or strips characters"
    if "a leading space" in steps:
        return "puts a space before every text (add_prefix_space)"
    if splitter is None:
        return f"splits text in its own way ({', then '.join(steps) or 'not at all'})"
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        if bpe[option]:
            return f"sets {option}"
    if bpe["ignore_merges"] != (splitter == "llama-bpe"):
        return f"sets ignore_merges={bpe['ignore_merges']} with this splitting"
    if bpe["unk_token"] and not set(ByteLevel.alphabet()) <= bpe["vocab"].keys():
        return "has an unknown token in place of some bytes"
    for added in stored["added_tokens"]:
        if added["lstrip"] or added["rstrip"] or added["single_word"]:
            return f"matches {added['content']} by the spaces around it"
    return None
