"""Read a model of Llama's layout as a RuqLM model, which has the same tensors under the same names."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from ruqlm_base.errors import RuqLMError, first_line
from ruqlm_base.sources import Source

from ..loading import check_memory, load_strictly, read_config
from ..models import RuqLMConfig
from .weights import check_tensors, empty_model, fill

LLAMA_TYPES = ("llama", "mistral")
SHARED_FIELDS = (
    *("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"),
    *("num_key_value_heads", "max_position_embeddings", "rms_norm_eps", "tie_word_embeddings", "rope_parameters"),
    *("pad_token_id", "bos_token_id", "eos_token_id"),
)


def from_llama(source: Source) -> PreTrainedModel:
    """Load a Llama-layout folder or Hub id as an fp32 `RuqLMForCausalLM`, with its generation settings."""
    if (kind := read_config(source).get("model_type")) not in LLAMA_TYPES:
        raise RuqLMError(
            f"{source} is a model of type {kind}, which lacks Llama's layout"
            if kind
            else f"{source}: config.json names no model_type; `ruqlm convert` reads a native checkpoint's file"
        )
    try:
        stored = AutoConfig.from_pretrained(source, trust_remote_code=False)
        features = _foreign_features(stored)
        config = RuqLMConfig(**{name: getattr(stored, name) for name in SHARED_FIELDS})
    except Exception as error:  # stock configs check their fields with exceptions of many kinds
        raise RuqLMError(f"{source}: config.json: {first_line(error.__cause__ or error)}") from error
    if features:
        raise RuqLMError(f"{source} uses {', '.join(features)}, which RuqLM can't represent")
    check_memory(config, 4, str(source))
    llama = load_strictly(AutoModelForCausalLM, source, config=stored, dtype=torch.float32)
    # transformers leaves a head untied, whatever the config says, when the file holds a different one.
    config.tie_word_embeddings = llama.lm_head.weight is llama.get_input_embeddings().weight
    model = empty_model(config)
    try:
        check_tensors(llama.state_dict(), model.state_dict())
    except RuqLMError as error:
        raise RuqLMError(f"{source}: {error}") from error
    model.generation_config = llama.generation_config
    return fill(model, llama.state_dict())


def _foreign_features(config: PreTrainedConfig) -> list[str]:
    features = [name for name in ("attention_bias", "mlp_bias", "quantization_config") if getattr(config, name, None)]
    if config.hidden_act not in ("silu", "swish"):
        features.append(f"hidden_act={config.hidden_act}")
    if config.head_dim * config.num_attention_heads != config.hidden_size:
        features.append(f"head_dim={config.head_dim} (not hidden_size / num_attention_heads)")
    window = config.sliding_window if config.model_type == "mistral" else None
    if window and window < config.max_position_embeddings:
        features.append(f"sliding_window={window}")
    return features + [f"the head of {name}" for name in config.architectures or [] if "CausalLM" not in name]
