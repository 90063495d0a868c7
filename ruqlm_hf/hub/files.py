"""Choose what of a model's folder is published: named files only, so that nothing else can leak."""

import json
import logging
import os
import re
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import transformers
from transformers.dynamic_module_utils import get_relative_import_files

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import contents

from .. import models
from ..data.tokenizer import load_tokenizer
from ..loading import load_config, load_strictly, read_config
from ..models.heads import CausalLM
from .card import CARD, card_for_repository, write_card

logger = logging.getLogger(__name__)

# The files that decide what `from_pretrained` loads. One left over from another model would change that.
MODEL_FILE = re.compile(
    r"(config|generation_config|tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|model(-\d+-of-\d+)?\.safetensors|model\.safetensors\.index\.json|merges\.txt|chat_template\.jinja|loss\.png"
)
# With an adapter's files in a repository, transformers loads that adapter and its base, not the model beside them.
ADAPTER_FILES = {"adapter_config.json", "adapter_model.safetensors"}
_LICENCE = re.compile(r"licen[cs]e(\.md|\.txt)?", re.IGNORECASE)
_PATH_KEY = re.compile(r"_?name_or_path|\w+_file")  # where transformers notes what it loaded from


def files_to_publish(folder: Path) -> dict[str, Path | bytes]:
    """The model, tokenizer, code, card, plot and licence in a folder, once the model is seen to load whole."""
    stored = read_config(folder)
    names = {name for name in contents(folder) if MODEL_FILE.fullmatch(name) or _LICENCE.fullmatch(name)}
    if not any(name.endswith(".safetensors") for name in names):
        raise RuqLMError(f"{folder} holds no model.safetensors; push takes a folder that save_pretrained wrote")
    model = _load(folder, stored)
    if names & {"tokenizer.json", "vocab.json"}:
        load_tokenizer(folder)
    else:
        logger.warning(f"{folder} holds no tokenizer, so the published model will take token ids only")

    files: dict[str, Path | bytes] = {name: folder / name for name in sorted(names | _code(folder, stored))}
    for name in names & {"config.json", "tokenizer_config.json"}:
        settings = json.loads((folder / name).read_bytes())
        if paths := list(filter(_PATH_KEY.fullmatch, settings)):
            files[name] = json.dumps({key: settings[key] for key in settings if key not in paths}, indent=2).encode()
    if (folder / CARD).is_file():
        files[CARD] = _read_card(folder / CARD)
    elif isinstance(model, CausalLM):
        with TemporaryDirectory() as scratch:
            write_card(scratch, model.config, name=folder.resolve().name)
            files[CARD] = Path(scratch, CARD).read_bytes()
    return files


def named_after(files: dict[str, Path | bytes], folder: Path, repo: str) -> dict[str, Path | bytes]:
    """The same files, with a card that speaks of the repository and not of the folder."""
    if not isinstance(card := files.get(CARD), bytes):
        return files
    return files | {CARD: card_for_repository(card.decode(), folder.resolve().name, repo).encode()}


def _load(folder: Path, stored: dict[str, Any]) -> transformers.PreTrainedModel:
    """The model under the head that it was saved with: one of ours, or a stock export."""
    name = str((stored.get("architectures") or [None])[0])
    model_class = getattr(models, name, None) or getattr(transformers, name, None)
    if model_class is None:
        raise RuqLMError(
            f"{folder}: config.json names the model class {name}, which is not RuqLM's, NanoSLM's or stock"
        )
    return load_strictly(model_class, folder, config=load_config(folder))


def _code(folder: Path, stored: dict[str, Any]) -> set[str]:
    """The modules that `auto_map` names and those that they import, but not a script that lies beside them."""
    entries = {folder / f"{target.partition('.')[0]}.py" for target in stored.get("auto_map", {}).values()}
    try:
        return {Path(file).name for entry in entries for file in [entry, *get_relative_import_files(entry)]}
    except FileNotFoundError as error:
        raise RuqLMError(
            f"{folder} lacks {Path(error.filename).name}, which is part of the model's code; "
            "load the model with ruqlm_hf imported, and save it again"
        ) from error


def _read_card(file: Path) -> bytes:
    """The card without a byte-order mark, which would hide its metadata from the Hub."""
    try:
        card = file.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise RuqLMError(f"{file} is not UTF-8, which the Hub needs; save it as UTF-8") from error
    # PEFT's cards name the folder that the base model was loaded from.
    bases = [name for name in re.findall(r"^base_model: *(.+)", card, re.MULTILINE) if os.path.isdir(name)]
    paths = [f"{place}{os.sep}" for place in (Path.home(), file.parent.resolve().parent) if len(place.parts) > 2]
    if found := bases + [path for path in paths if path in card]:
        raise RuqLMError(f"{file} names the local path {found[0]}; take that out, or delete the card to get a new one")
    return card.encode()
