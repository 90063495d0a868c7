"""Turn a prompt or a conversation into ids, with our tokenizer or another's."""

from collections.abc import Mapping, Sequence

from transformers import PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError


def start_id(tokenizer: PreTrainedTokenizerFast) -> int:
    """The token that opens a document: BOS, or EOS where there is none."""
    return tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id


def encode_prompt(tokenizer: PreTrainedTokenizerFast, text: str) -> list[int]:
    """The start token and the text, in which a typed `</s>` is only text."""
    return [start_id(tokenizer), *tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True)]


def encode_chat(tokenizer: PreTrainedTokenizerFast, messages: Sequence[Mapping[str, str]]) -> list[int]:
    """A conversation in the tokenizer's chat template, up to where the next answer begins."""
    if tokenizer.chat_template is None:
        raise RuqLMError("this tokenizer has no chat template; use a plain prompt")
    return tokenizer.apply_chat_template(
        list(messages), add_generation_prompt=True, sanitize_control_tokens=True, return_dict=False
    )
