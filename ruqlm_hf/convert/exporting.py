"""Export a model to the native code, stock transformers, llama.cpp or ONNX."""

import copy
import logging
import os
from pathlib import Path

import torch
from transformers import PreTrainedModel, PreTrainedTokenizerFast

from ruqlm_base.errors import RuqLMError, import_extra
from ruqlm_base.outputs import check_file, check_folder, staged_file, staged_folder
from ruqlm_base.sources import Source

from ..data.tokenizer import save_tokenizer
from ..loading import load_model
from ..models import NanoSLMForCausalLM, RuqLMForCausalLM
from .gguf_file import write_gguf
from .native import to_native
from .onnx_folder import write_onnx
from .overwriting import check_apart
from .stock import write_stock
from .tokenizer import fit_tokenizer, own_tokenizer, read_tokenizer
from .weights import HEAD, check_range, check_tensors, empty_model, fill, read_dtype

logger = logging.getLogger(__name__)

FORMATS = ("native", "stock", "gguf", "onnx")


def export_model(
    model: Source | PreTrainedModel,
    format: str,
    out: Source,
    *,
    tokenizer: Source | PreTrainedTokenizerFast | None = None,
    dtype: str | torch.dtype = "float32",
    int8: bool = False,
    with_runtime: bool = False,
    force: bool = False,
) -> Path:
    """Write a model, given as a folder, a Hub id or an object: to a file as native or GGUF, else to a folder.

    `tokenizer` defaults to the one in the model's folder. `with_runtime` puts transformers.js, from npm,
    into an ONNX folder, where its page looks for it.
    """
    precision = read_dtype(dtype)
    _check_options(format, precision, int8, with_runtime)
    source = model if isinstance(model, str | os.PathLike) else None
    home = source or getattr(model, "name_or_path", "")
    if home:
        check_apart(home, out)
    (check_file if format in ("native", "gguf") else check_folder)(out, force)
    plain = _plain_copy(model if source is None else load_model(source))
    check_range(plain.state_dict(), torch.float16 if int8 and format == "gguf" else precision)
    if format == "native":
        checkpoint = to_native(plain.to(precision))
        with staged_file(out, force) as file, file.open("wb") as handle:
            torch.save(checkpoint, handle)
        return Path(out)

    if tokenizer is None and home:
        tokenizer = own_tokenizer(home)
    elif isinstance(tokenizer, str | os.PathLike):
        tokenizer = read_tokenizer(tokenizer)
    if tokenizer is not None:
        fit_tokenizer(plain, tokenizer)
    elif format == "stock":
        logger.warning("no tokenizer: the exported model takes token ids (see --tokenizer)")
    else:
        raise RuqLMError(f"{source or 'the model'} has no tokenizer, which {format} needs; pass --tokenizer")

    with (staged_file if format == "gguf" else staged_folder)(out, force) as target:
        if format == "gguf":
            write_gguf(plain, tokenizer, target, Path(out).stem, precision, int8)
        elif format == "onnx":
            write_onnx(plain, tokenizer, target, int8, with_runtime)
        else:
            write_stock(plain, target, precision)
            if tokenizer is not None:
                save_tokenizer(tokenizer, target)
    return Path(out)


def _check_options(format: str, dtype: torch.dtype, int8: bool, with_runtime: bool) -> None:
    if format not in FORMATS:
        raise RuqLMError(f"{format!r} is no format; choose {', '.join(FORMATS)}")
    if int8 and format not in ("gguf", "onnx"):
        raise RuqLMError(f"--int8 is for gguf and onnx; {format} takes --dtype")
    if dtype != torch.float32 and (int8 or format == "onnx"):
        raise RuqLMError(f"--dtype does not go with {'--int8' if int8 else 'onnx, which is float32 or --int8'}")
    if with_runtime and format != "onnx":
        raise RuqLMError("--with-runtime is for --format onnx")
    if format in ("gguf", "onnx"):
        import_extra(format, format)
    if format == "onnx":
        import_extra("onnxscript", format)


def _plain_copy(model: PreTrainedModel) -> PreTrainedModel:
    """A checked fp32 model on the CPU, whose settings can change without touching the caller's."""
    if not isinstance(model, RuqLMForCausalLM | NanoSLMForCausalLM):
        hint = "; merge the adapter first" if hasattr(model, "peft_config") else ""
        raise RuqLMError(f"only RuqLMForCausalLM and NanoSLMForCausalLM export, not {type(model).__name__}{hint}")
    config, weights = copy.deepcopy(model.config), model.state_dict()
    # Merging an adapter can part the head from the embedding while the config still calls them tied.
    config.tie_word_embeddings &= HEAD in weights and torch.equal(weights[HEAD], model.get_input_embeddings().weight)
    plain = empty_model(config)
    check_tensors(weights, plain.state_dict())
    plain.generation_config = copy.deepcopy(model.generation_config)
    return fill(plain, weights)
