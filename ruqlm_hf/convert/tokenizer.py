"""Read a tokenizer that came with a checkpoint, keeping its ids, and fit a model's special ids to it."""

import json
import logging
import re
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedModel, PreTrainedTokenizerFast
from transformers.utils import cached_file

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.sources import Source, check_source, is_hub_id

from ..data.tokenizer import ASSISTANT, CHAT_TEMPLATE, USER, PortableTokenizer, load_tokenizer

logger = logging.getLogger(__name__)

_USUAL_NAMES = {
    "bos_token": ("<s>", "<bos>", "[BOS]", "<|bos|>", "<|startoftext|>", "<|begin_of_text|>", "<sos>", "[CLS]"),
    "eos_token": ("</s>", "<eos>", "[EOS]", "<|eos|>", "<|endoftext|>", "<|end_of_text|>", "<eot>", "[SEP]"),
    "pad_token": ("<pad>", "[PAD]", "<|pad|>", "<|padding|>"),
    "unk_token": ("<unk>", "[UNK]", "<|unk|>"),
}
_OTHER_SPECIAL = re.compile(r"<\|\w+\|>|<mask>|\[MASK\]")


def own_tokenizer(source: Source) -> PreTrainedTokenizerFast | None:
    """The tokenizer in a model's folder or Hub repository, if it has one."""
    names = ("tokenizer.json", "vocab.json", "tokenizer.model")
    if is_hub_id(source):
        present = any(cached_file(source, name, _raise_exceptions_for_missing_entries=False) for name in names)
        return read_tokenizer(source) if present else None
    if file := _find_file(Path(source)):
        return read_tokenizer(file)
    return _for_prompts(load_tokenizer(source)) if (Path(source) / "tokenizer.model").is_file() else None


def _find_file(folder: Path) -> Path | None:
    """The tokenizer's main file in a folder, or in its `tokenizer` sub-folder."""
    for place in (folder, folder / "tokenizer"):
        for pattern in ("tokenizer.json", "vocab.json", "*tokenizer.json", "*vocab.json"):
            found = [path for path in sorted(place.glob(pattern)) if not path.name.startswith(".")]
            if len(found) > 1:
                raise RuqLMError(f"{place} holds {found[0].name} and {found[1].name}; choose one with --tokenizer")
            if found:
                return found[0]
    return None


def read_tokenizer(source: Source) -> PreTrainedTokenizerFast:
    """Read a `tokenizer.json`, either file of a `vocab.json` and `merges.txt` pair, a folder or a Hub id."""
    check_source(source)
    if is_hub_id(source):
        return _for_prompts(load_tokenizer(source))
    file = _find_file(Path(source)) if Path(source).is_dir() else Path(source)
    if file is None:
        raise RuqLMError(f"{source} holds neither a tokenizer.json nor a vocab.json and merges.txt")
    file = file.with_name(re.sub(r"merges\.txt$", "vocab.json", file.name))
    settings = _read_settings(file.parent)
    # transformers finds only these two names, and reads a pair only if it is told the class.
    loadable = file.name == "tokenizer.json" or (file.name == "vocab.json" and "tokenizer_class" in settings)
    if loadable and "eos_token" in settings:
        return _for_prompts(load_tokenizer(file.parent))
    return _for_prompts(_read_bare(file, settings))


def fit_tokenizer(model: PreTrainedModel, tokenizer: PreTrainedTokenizerFast) -> int:
    """Give a model the tokenizer's special ids. Returns the tokenizer's size, which the model must cover."""
    size, rows = 1 + max(tokenizer.get_vocab().values()), model.config.vocab_size
    if size > rows:
        raise RuqLMError(f"the tokenizer has {size} entries and the model only {rows}; pass its own with --tokenizer")
    for settings in (model.config, model.generation_config):
        settings.bos_token_id, settings.pad_token_id = tokenizer.bos_token_id, tokenizer.pad_token_id
    model.config.eos_token_id = tokenizer.eos_token_id
    stated = model.generation_config.eos_token_id
    stated = stated if isinstance(stated, list) else [stated]
    if tokenizer.eos_token_id not in stated:  # a default, or another tokenizer's: here it may be an ordinary token
        stated = [end for end in stated if end in tokenizer.added_tokens_decoder]
    ends = [end for end in dict.fromkeys([tokenizer.eos_token_id, _turn_end(tokenizer), *stated]) if end is not None]
    model.generation_config.eos_token_id = ends[0] if len(ends) == 1 else ends
    return size


def template_ids(tokenizer: PreTrainedTokenizerFast) -> tuple[list[int], list[int]]:
    """The ids that encoding puts before a text, and after it."""
    word = next(token for token in tokenizer.get_vocab() if token.isalnum())
    encoded = tokenizer(word, return_special_tokens_mask=True)
    ids, added = encoded["input_ids"], [*encoded["special_tokens_mask"], 0]
    start = added.index(0)
    return ids[:start], [token for token, special in zip(ids[start:], added[start:], strict=False) if special]


def _read_settings(folder: Path) -> dict[str, Any]:
    settings: dict[str, Any] = {}
    for file in filter(Path.is_file, (folder / "special_tokens_map.json", folder / "tokenizer_config.json")):
        try:
            settings |= {key: value for key, value in json.loads(file.read_bytes()).items() if value is not None}
        except (ValueError, AttributeError) as error:
            raise RuqLMError(f"{file} is not a JSON object: {error}") from error
    return settings


def _read_bare(file: Path, settings: dict[str, Any]) -> PreTrainedTokenizerFast:
    """A tokenizer's files don't say which token is which, so where the settings don't either, the usual names do."""
    merges = file.with_name(file.name.replace("vocab.json", "merges.txt")) if file.name.endswith("vocab.json") else None
    if merges and not merges.is_file():
        raise RuqLMError(f"{file} needs its {merges.name} beside it")
    try:
        content = json.loads(file.read_bytes())
        backend = _byte_level_bpe(content, merges) if merges else Tokenizer.from_str(json.dumps(content))
    except Exception as error:  # `tokenizers` raises bare Exceptions
        raise RuqLMError(f"{file} can't be read as a tokenizer: {first_line(error)}") from error
    vocabulary = backend.get_vocab()
    roles = {
        role: names[0]
        for role, usual in _USUAL_NAMES.items()
        if (names := [form for name in usual for form in (name, name.upper()) if form in vocabulary])
    }
    for role in _USUAL_NAMES.keys() & settings.keys():
        name = settings[role].get("content") if isinstance(settings[role], dict) else settings[role]
        if str(name) not in vocabulary:
            raise RuqLMError(f"{file} lacks {name}, which the settings beside it give as {role}")
        roles[role] = str(name)
    if "eos_token" not in roles:
        raise RuqLMError(
            f"{file} has no end token of a usual name, such as </s>; "
            'put a tokenizer_config.json beside it that holds {"eos_token": "NAME"}'
        )
    others = [name for name in vocabulary if _OTHER_SPECIAL.fullmatch(name) and name not in roles.values()]
    assumed = [f"{role}={name} (id {vocabulary[name]})" for role, name in roles.items()]
    if merges:
        assumed.append("byte-level BPE with GPT-2's splitting and no leading space")
        if roles.get("bos_token") not in (None, roles["eos_token"]):  # GPT-2's names one token for both, and adds none
            _open_with(backend, [vocabulary[roles["bos_token"]]])
            assumed.append(f"that a text starts with {roles['bos_token']}")
    chats = {USER, ASSISTANT} <= vocabulary.keys() and "bos_token" in roles
    if chats:
        assumed.append(f"the chat template with {USER} and {ASSISTANT}")
    logger.warning("%s: assumed %s", file, ", ".join(assumed))
    return PortableTokenizer(
        tokenizer_object=backend,
        extra_special_tokens=sorted(others, key=lambda name: vocabulary[name]),
        chat_template=CHAT_TEMPLATE if chats else None,
        sanitize_control_tokens=True,
        model_input_names=["input_ids", "attention_mask"],
        **roles,
    )


def _byte_level_bpe(vocabulary: dict[str, int], merges: Path) -> Tokenizer:
    if "Ġ" not in vocabulary:
        raise ValueError("it is not byte-level, and the pair doesn't tell how it splits text; use its tokenizer.json")
    lines = merges.read_text(encoding="utf-8-sig").splitlines()
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    made = {"".join(pair) for pair in pairs}
    unmade = [token for token in vocabulary if len(token) > 1 and token not in made and token[0] not in "<["]
    if len(unmade) > 8:  # a few are fillers
        raise ValueError(f"no line of {merges.name} makes {len(unmade)} of its tokens; is that file cut short?")
    backend = Tokenizer(models.BPE(vocabulary, [(left, right) for left, right in pairs]))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return backend


def _for_prompts(tokenizer: PreTrainedTokenizerFast) -> PreTrainedTokenizerFast:
    """Undo what suits a training script and spoils a prompt: an end token after the text, padding and truncation."""
    before, after = template_ids(tokenizer)
    if len(before) == 1 and tokenizer.bos_token is None:  # prompts and training texts are opened with the BOS
        tokenizer.bos_token = tokenizer.convert_ids_to_tokens(before[0])
    if after:
        logger.info("the tokenizer ended every text with %s; prompts now stay open", tokenizer.decode(after))
        tokenizer.init_kwargs.pop("add_eos_token", None)
        _open_with(tokenizer.backend_tokenizer, before)
        tokenizer.__class__ = PortableTokenizer  # a class such as RoBERTa's puts its own template back on each load
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    return tokenizer


def _open_with(backend: Tokenizer, ids: list[int]) -> None:
    start = [str(backend.id_to_token(token)) for token in ids]  # transformers.js reads these names as the tokens
    backend.post_processor = processors.TemplateProcessing(
        single=[*start, "$A"], pair=[*start, "$A", "$B:1"], special_tokens=list(zip(start, ids, strict=True))
    )


def _turn_end(tokenizer: PreTrainedTokenizerFast) -> int | None:
    """The special token with which the chat template closes an answer, which need not be the EOS."""
    if tokenizer.chat_template is None:
        return None
    turns = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "ANSWER"}]
    try:
        closing = tokenizer.apply_chat_template(turns, tokenize=False).rpartition("ANSWER")[2]
    except Exception as error:  # a template raises whatever its author chose
        raise RuqLMError(f"the tokenizer's chat template fails: {first_line(error)}") from error
    added = tokenizer.added_tokens_decoder
    return next((token for token in tokenizer.encode(closing, add_special_tokens=False) if token in added), None)
