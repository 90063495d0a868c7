"""Check a set of tensors against what a model needs, and build the model around them."""

import re
from collections.abc import Collection, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ruqlm_base.errors import RuqLMError

from ..models import NanoSLMForCausalLM, RuqLMForCausalLM

Weights = dict[str, Tensor]
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def empty_model(config: PreTrainedConfig) -> PreTrainedModel:
    """A causal language model whose tensors have shapes but no memory."""
    with torch.device("meta"):
        return (NanoSLMForCausalLM if config.model_type == "nanoslm" else RuqLMForCausalLM)(config)


def fill(model: PreTrainedModel, weights: Weights) -> PreTrainedModel:
    """Give an empty model its weights, in fp32 on the CPU. Those that already are stay shared, not copied."""
    model.load_state_dict({name: x.detach().to("cpu", torch.float32) for name, x in weights.items()}, assign=True)
    if model.config.tie_word_embeddings:
        model.lm_head.weight = model.get_input_embeddings().weight
    return model.eval()


def check_tensors(found: Mapping[str, Tensor], expected: Mapping[str, Tensor]) -> None:
    """Name every kind of fault at once: tensors that are missing, extra, misshapen, not floats or not finite."""
    shared = [name for name in expected if name in found]
    floats = [name for name in shared if found[name].is_floating_point()]
    faults = {
        "missing": [name for name in expected if name not in found],
        "unexpected": [name for name in found if name not in expected],
        "misshapen": [
            f"{name} is {list(found[name].shape)}, not {list(expected[name].shape)}"
            for name in shared
            if found[name].shape != expected[name].shape
        ],
        "not floating-point": [name for name in shared if not found[name].is_floating_point()],
        "NaN or infinite": [name for name in floats if not _within(found[name], torch.float32)],
    }
    if any(faults.values()):
        raise RuqLMError("; ".join(f"{kind} tensors: {listing(names)}" for kind, names in faults.items() if names))


def read_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """A precision, under any of its usual names."""
    name = re.sub(r"^(b?)fp?(?=\d)", r"\1float", str(dtype).lower().removeprefix("torch."))
    if name not in ("float32", "float16", "bfloat16"):
        raise RuqLMError(f"the dtype must be float32, float16 or bfloat16, not {dtype}")
    return getattr(torch, name)


def check_range(weights: Mapping[str, Tensor], dtype: torch.dtype) -> None:
    """Refuse weights that are not finite, or that would become infinite in a precision."""
    if beyond := [name for name, tensor in weights.items() if not _within(tensor, dtype)]:
        raise RuqLMError(f"{listing(beyond)}: not finite in {str(dtype).removeprefix('torch.')}")


def _within(tensor: Tensor, dtype: torch.dtype) -> bool:
    """The extremes tell, since NaN spreads to them, and they need no mask in memory."""
    return tensor.numel() == 0 or all(bool(extreme.to(dtype).isfinite()) for extreme in tensor.float().aminmax())


def listing(names: Collection[str], most: int = 6) -> str:
    """The first few names, and a count of the rest."""
    return ", ".join(list(names)[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
