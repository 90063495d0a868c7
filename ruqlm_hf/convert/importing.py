"""Turn a native checkpoint, or a model of Llama's layout, into a model folder."""

import logging
from pathlib import Path
from typing import Any, Literal

import torch
from transformers import PreTrainedModel

from ruqlm_base.errors import RuqLMError
from ruqlm_base.outputs import check_folder, staged_folder
from ruqlm_base.sources import Source, check_source, is_hub_id

from ..data.tokenizer import save_tokenizer
from ..loading import load_model, read_config
from .arguments import gather_arguments
from .checkpoint import SUFFIXES, read_checkpoint
from .native import find_layout, from_native
from .overwriting import check_apart
from .tokenizer import fit_tokenizer, own_tokenizer, read_tokenizer
from .weights import check_range, listing, read_dtype

logger = logging.getLogger(__name__)


def convert_checkpoint(
    source: Source,
    out: Source,
    *,
    tokenizer: Source | Literal[False] | None = None,
    args_file: Source | None = None,
    dtype: str | torch.dtype = "float32",
    force: bool = False,
    **arguments: Any,
) -> PreTrainedModel:
    """Convert a native checkpoint file, or a Llama-layout folder or Hub id, save it in `out`, and return it.

    `tokenizer` defaults to the one beside the checkpoint; `False` leaves it out. Other keywords are native
    constructor arguments, such as `n_heads`, for what the checkpoint does not store.
    """
    check_source(source)
    check_apart(source, out)
    check_folder(out, force)
    precision = read_dtype(dtype)
    arguments = {name: value for name, value in arguments.items() if value is not None}
    file = _native_file(source)
    if file:
        model = _read_native(file, Path(args_file) if args_file else None, arguments)
    elif arguments or args_file:
        raise RuqLMError(
            f"{source} has its shape in config.json; {next(iter(arguments), '--args')} is for native checkpoints"
        )
    else:
        model = load_model(source)

    found = None
    if tokenizer is not False:
        found = read_tokenizer(tokenizer) if tokenizer else own_tokenizer(file.parent if file else source)
    if found is None:
        logger.warning(
            "no tokenizer: the model takes token ids, and exports only to native and stock (see --tokenizer)"
        )
    elif (size := fit_tokenizer(model, found)) < model.config.vocab_size:
        logger.warning(
            "the tokenizer has %d entries and the model %d; check that they belong together",
            size,
            model.config.vocab_size,
        )
    check_range(model.state_dict(), precision)
    model.to(precision)
    with staged_folder(out, force) as folder:
        model.save_pretrained(folder)
        if found is not None:
            save_tokenizer(found, folder)
    return model


def _native_file(source: Source) -> Path | None:
    """The checkpoint that a source names, or None for a transformers model."""
    if is_hub_id(source):
        return None
    path = Path(source)
    if not path.is_dir():
        return path
    if (path / "config.json").is_file() and read_config(path).keys() & {"architectures", "hidden_size"}:
        return None
    files = sorted(file for file in path.iterdir() if file.suffix.lower() in SUFFIXES and file.name[0] != ".")
    if not files:
        raise RuqLMError(f"{path} holds no checkpoint ({', '.join(SUFFIXES)})")
    if len(files) > 1:
        raise RuqLMError(f"{path} holds {listing([file.name for file in files])}; name the one to convert")
    return files[0]


def _read_native(file: Path, args_file: Path | None, given: dict[str, Any]) -> PreTrainedModel:
    try:
        tensors, stored = read_checkpoint(file)
        model = from_native(tensors, gather_arguments(find_layout(tensors), file, stored, args_file, given))
    except RuqLMError as error:
        raise RuqLMError(f"{file}: {error}") from error
    # Only a tokenizer knows these. A wrong EOS would cut generation short.
    for settings in (model.config, model.generation_config):
        settings.pad_token_id = settings.bos_token_id = settings.eos_token_id = None
    return model
