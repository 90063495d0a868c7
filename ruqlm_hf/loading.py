"""Load a model so that a damaged or incomplete folder is an error, never a model with random weights."""

import os
from pathlib import Path
from typing import Any

import psutil
import torch
from huggingface_hub.errors import RepositoryNotFoundError
from safetensors import SafetensorError
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig, PreTrainedConfig, PreTrainedModel

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.outputs import recover
from ruqlm_base.sources import Source, check_source, is_hub_id

from .models.configuration import DecoderConfig
from .presets import count_parameters

_BYTES_PER_LAYER = 100_000  # what a block's Python objects take, however narrow it is
_QUICK_TO_BUILD = 50_000_000  # parameters; transformers builds a model whole before it tells what the file lacks
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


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
    if heads := [name for name in config.architectures or [] if name.endswith("Classification")]:
        raise RuqLMError(f"{source} is a {heads[0]}, not a language model; run it with transformers' pipeline")
    check_memory(config, dtype.itemsize, str(source))
    stored = sum(file.stat().st_size for file in Path(source).glob("*.safetensors"))
    if stored and count_parameters(config) > max(stored, _QUICK_TO_BUILD):
        raise RuqLMError(f"{source}: the weights are truncated, or too few for the model that config.json describes")
    model = load_strictly(AutoModelForCausalLM, source, config=config, dtype=dtype)
    model.record_untying()  # a file may hold a head of its own, whatever its config says
    return model.to(target)


def read_config(source: Source) -> dict[str, Any]:
    """A model's `config.json`, as it is stored."""
    check_source(source)
    if not is_hub_id(source):
        _check_model_folder(Path(source))
    try:
        stored = PreTrainedConfig.get_config_dict(source)[0]
    except (OSError, ValueError, TypeError, RecursionError) as error:
        if isinstance(error.__cause__, RepositoryNotFoundError):
            raise RuqLMError(
                f"{source}: no such folder, and no such model on the Hub; a private one needs `hf auth login`"
            ) from error
        fault = "no such folder, and the Hub gave no model" if is_hub_id(source) else "cannot read config.json"
        raise RuqLMError(f"{source}: {fault}: {_cause(error)}") from error
    if not stored or not isinstance(stored, dict):
        raise RuqLMError(f"{source} holds no model: config.json is missing or has no settings")
    return stored


def load_config(source: Source) -> PreTrainedConfig:
    """A model's config, checked."""
    try:
        return AutoConfig.from_pretrained(source, trust_remote_code=False)
    except Exception as error:  # a field of the wrong type fails wherever it is first used
        raise RuqLMError(f"{source}: config.json is wrong: {first_line(error)}") from error


def load_strictly(model_class: Any, source: Source, **kwargs: Any) -> PreTrainedModel:
    """`from_pretrained`, refusing weights that are unreadable, missing, misshapen or left over."""
    if os.path.isfile(os.path.join(source, "generation_config.json")):
        try:
            GenerationConfig.from_pretrained(source)  # transformers would put defaults in place of a damaged one
        except (OSError, ValueError, TypeError) as error:
            raise RuqLMError(f"{source}: cannot read generation_config.json: {_cause(error)}") from error
    try:
        model, report = model_class.from_pretrained(
            source, output_loading_info=True, ignore_mismatched_sizes=True, trust_remote_code=False, **kwargs
        )
    except SafetensorError as error:
        raise RuqLMError(
            f"{source}: the weights file is truncated or damaged ({first_line(error)}); "
            "fetch it again, with git-lfs installed if it came from a clone"
        ) from error
    except Exception as error:  # an index or a pickle that is cut short can raise almost anything
        raise RuqLMError(f"{source}: cannot load the weights: {first_line(error)}") from error
    if getattr(model, "peft_config", None):  # transformers applied it, perhaps to weights that already include it
        raise RuqLMError(
            f"{source} holds an adapter as well as a model; keep the model, or the merged one, in a folder of its own"
        )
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
    if needed > (total := _memory()):
        raise RuqLMError(
            f"{name}: {parameters:,} parameters need {-(-needed // 10**9):,} GB, "
            f"and this machine has {total / 1e9:.1f} GB of memory"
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


def _check_model_folder(folder: Path) -> None:
    if not folder.is_dir():
        raise RuqLMError(f"{folder} is a file, not a model folder; `ruqlm convert` makes one from a checkpoint")
    recover(folder)
    if not (folder / "config.json").is_file():
        hints = {
            "checkpoints": "; its training did not finish, so add --resume to that command",
            "adapter_config.json": "; it is an adapter, so save the model that merge_and_unload() returns",
        }
        hint = next((hint for name, hint in hints.items() if (folder / name).exists()), "")
        raise RuqLMError(f"{folder} holds no config.json{hint}")


def _cause(error: Exception) -> str:
    """transformers calls a file invalid, and leaves the line and the reason in the error before."""
    return first_line(error.__context__ if isinstance(error.__context__, ValueError) else error)


def _memory() -> int:
    """The bytes that this process may have: the machine's, or less in a container or under `ulimit -v`."""
    limits = [psutil.virtual_memory().total]
    if _CONTAINER_LIMIT.exists() and (limit := _CONTAINER_LIMIT.read_text().strip()).isdigit():
        limits.append(int(limit))
    if psutil.LINUX:
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)
