"""Read a model of Llama's layout as a RuqLM model, which has the same tensors under the same names."""

from typing import Any

import torch
from transformers import AutoModelForCausalLM, PreTrainedModel

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.sources import Source

from ..loading import load_strictly, read_config
from ..models import RuqLMConfig
from ..models.configuration import ROPE_TYPES
from .weights import check_tensors, empty_model, fill

LLAMA_TYPES = ("llama", "mistral")
SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings", "rope_parameters"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
)


def from_llama(source: Source) -> PreTrainedModel:
    """Load a Llama-layout folder or Hub id as an fp32 `RuqLMForCausalLM`, with its generation settings."""
    stored = read_config(source)
    if stored.get("model_type") not in LLAMA_TYPES:
        raise RuqLMError(f"{source} is a model of type {stored.get('model_type')}, which lacks Llama's layout")
    if features := _foreign_features(stored):
        raise RuqLMError(f"{source} uses {', '.join(features)}, which RuqLM can't represent")
    llama = load_strictly(AutoModelForCausalLM, source, dtype=torch.float32)
    try:
        fields = {name: getattr(llama.config, name) for name in SHARED_FIELDS}
        # transformers leaves a head untied, whatever the config says, when the file holds a different one.
        fields["tie_word_embeddings"] = llama.lm_head.weight is llama.get_input_embeddings().weight
        model = empty_model(RuqLMConfig(**fields))
        check_tensors(llama.state_dict(), model.state_dict())
    except ValueError as error:
        raise RuqLMError(f"{source}: {first_line(error)}") from error
    model.generation_config = llama.generation_config
    return fill(model, llama.state_dict())


def _foreign_features(stored: dict[str, Any]) -> list[str]:
    features = [name for name in ("attention_bias", "mlp_bias", "quantization_config") if stored.get(name)]
    if stored.get("hidden_act", "silu") not in ("silu", "swish"):
        features.append(f"hidden_act={stored['hidden_act']}")
    rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if (scaling := rope.get("rope_type", rope.get("type", "default"))) not in ROPE_TYPES:
        features.append(f"{scaling} RoPE scaling")
    if stored.get("head_dim") not in (None, stored.get("hidden_size", 4096) / stored.get("num_attention_heads", 32)):
        features.append(f"head_dim={stored['head_dim']} (not hidden_size / num_attention_heads)")
    window = stored.get("sliding_window", 4096) if stored["model_type"] == "mistral" else None
    if window and window < stored.get("max_position_embeddings", 131072):
        features.append(f"sliding_window={window}")
    features += [f"the head of {name}" for name in stored.get("architectures") or [] if "CausalLM" not in name]
    return features
