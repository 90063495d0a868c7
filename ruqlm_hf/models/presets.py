"""Named model sizes."""

from typing import Any

from .configuration import DecoderConfig, NanoSLMConfig, RuqLMConfig


def _ruqlm(width: int, layers: int, heads: int) -> tuple[type[DecoderConfig], dict[str, int]]:
    return RuqLMConfig, {"hidden_size": width, "num_hidden_layers": layers, "num_attention_heads": heads}


PRESETS: dict[str, tuple[type[DecoderConfig], dict[str, int]]] = {
    "ruq-0.7m": _ruqlm(64, 4, 2),
    "ruq-2m": _ruqlm(128, 4, 2),
    "ruq-5m": _ruqlm(256, 4, 4),
    "ruq-14m": _ruqlm(384, 6, 6),
    "ruq-30m": _ruqlm(512, 8, 8),
    "nano-1m": (NanoSLMConfig, {}),
}


def preset(name: str, **overrides: Any) -> DecoderConfig:
    """The config of a named size. Overrides take Llama's field names or the native ones."""
    if name not in PRESETS:
        raise ValueError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    config_class, shape = PRESETS[name]
    overridden = {config_class.attribute_map.get(key, key) for key in overrides}
    return config_class(**{key: size for key, size in shape.items() if key not in overridden}, **overrides)


def count_parameters(config: DecoderConfig, embeddings: bool = True) -> int:
    """The size of a config's language model, without building it."""
    width, layers, nano = config.hidden_size, config.num_hidden_layers, config.model_type == "nanoslm"
    attention = 2 * width * (width + config.num_key_value_heads * config.head_dim)
    mlp = (2 if nano else 3) * width * config.intermediate_size
    body = layers * (attention + mlp) + (2 * layers + 1) * (2 if nano else 1) * width
    rows = config.vocab_size * (1 if config.tie_word_embeddings else 2) + nano * config.max_position_embeddings
    return body + embeddings * rows * width
