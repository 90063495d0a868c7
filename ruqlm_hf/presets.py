"""The configs of the named sizes, and the size of any config."""

from typing import Any

from ruqlm_base.presets import PRESETS, check_presets

from .models.configuration import DecoderConfig, NanoSLMConfig, RuqLMConfig


def preset(name: str, **overrides: Any) -> DecoderConfig:
    """The config of a named size. Overrides take Llama's field names or the native ones."""
    check_presets(name)
    architecture, *sizes = PRESETS[name]
    config_class = RuqLMConfig if architecture == "ruqlm" else NanoSLMConfig
    shape = zip(("hidden_size", "num_hidden_layers", "num_attention_heads"), sizes, strict=True)
    overridden = {config_class.attribute_map.get(key, key) for key in overrides}
    return config_class(**{key: size for key, size in shape if key not in overridden}, **overrides)


def count_parameters(config: DecoderConfig, embeddings: bool = True) -> int:
    """The size of a config's language model, without building it."""
    width, layers, nano = config.hidden_size, config.num_hidden_layers, config.model_type == "nanoslm"
    attention = 2 * width * (width + config.num_key_value_heads * config.head_dim)
    mlp = (2 if nano else 3) * width * config.intermediate_size
    body = layers * (attention + mlp) + (2 * layers + 1) * (2 if nano else 1) * width
    rows = config.vocab_size * (1 if config.tie_word_embeddings else 2) + nano * config.max_position_embeddings
    return body + embeddings * rows * width
