"""Load a model so that a damaged or incomplete folder is an error, never a model with random weights."""

from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.outputs import recover
from ruqlm_base.sources import Source, check_source, is_hub_id

from .models.configuration import DecoderConfig
from .models.presets import count_parameters

_BYTES_PER_LAYER = 100_000  # what a block's Python objects take, however narrow it is


def load_model(
    source: Source, device: str | torch.device | None = "cpu", dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """The language model in a folder or on the Hub: RuqLM, NanoSLM, or one in Llama's layout. No remote code runs."""
    target = choose_device(device)
    kind = read_config(source).get("model_type")
    if kind not in ("ruqlm", "nanoslm"):
        from .convert.llama import from_llama

        return from_llama(source).to(target, dtype)
    config = load_config(source)
    check_memory(config, dtype.itemsize, str(source))
    return load_strictly(AutoModelForCausalLM, source, config=config, dtype=dtype).to(target)


def read_config(source: Source) -> dict[str, Any]:
    """A model's `config.json`, as it is stored."""
    check_source(source)
    if not is_hub_id(source):
        folder = Path(source)
        if not folder.is_dir():
            raise RuqLMError(f"{folder} is a file, not a model folder; `ruqlm convert` makes one from a checkpoint")
        recover(folder)
        if not (folder / "config.json").is_file():
            hint = "; its training did not finish, so add --resume to that command"
            raise RuqLMError(f"{folder} holds no config.json{hint if (folder / 'checkpoints').is_dir() else ''}")
    try:
        stored = PreTrainedConfig.get_config_dict(source)[0]
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise RuqLMError(f"{source}: cannot read config.json: {first_line(error)}") from error
    if not stored:
        raise RuqLMError(f"{source} holds no model: config.json is missing or empty")
    return stored


def load_config(source: Source) -> PreTrainedConfig:
    """A model's config, checked."""
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except (ValueError, TypeError) as error:
        raise RuqLMError(f"{source}: config.json is wrong: {first_line(error)}") from error


def load_strictly(model_class: Any, source: Source, **kwargs: Any) -> PreTrainedModel:
    """`from_pretrained`, refusing weights that are unreadable, missing, misshapen or left over."""
    try:
        model, report = model_class.from_pretrained(
            source, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, **kwargs
        )
    except SafetensorError as error:
        raise RuqLMError(f"{source}: the weights file is truncated or damaged ({first_line(error)})") from error
    except (OSError, ValueError, RuntimeError) as error:
        raise RuqLMError(f"{source}: cannot load the weights: {first_line(error)}") from error
    faults = {
        "lack": report["missing_keys"],
        "have the wrong shape for": [entry[0] for entry in report["mismatched_keys"]],
        "hold the unknown tensor": report["unexpected_keys"],
    }
    for fault, names in faults.items():
        if names:
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            raise RuqLMError(f"{source}: the weights {fault} {min(names)}{more}, going by config.json")
    return model


def check_memory(config: DecoderConfig, bytes_per_parameter: int, name: str) -> None:
    """Refuse at once a model that this machine cannot hold."""
    parameters = count_parameters(config)
    needed = parameters * bytes_per_parameter + config.num_hidden_layers * _BYTES_PER_LAYER
    if needed > (total := psutil.virtual_memory().total):
        raise RuqLMError(
            f"{name}: {parameters:,} parameters need {needed / 1e9:,.0f} GB, "
            f"and this machine has {total / 1e9:.0f} GB of memory"
        )


def choose_device(name: str | torch.device | None) -> torch.device:
    """The named device, checked; by default a CUDA GPU if there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=name).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise RuqLMError(f"device {str(name)!r} is not available: {first_line(error)[:120]}") from error
    return torch.device(name)
