"""The configs of both architectures: Llama's field names, with the native names as aliases."""

import math
import os
from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from .remote_code import copy_code

NATIVE_NAMES = {
    "d_model": "hidden_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "n_kv_heads": "num_key_value_heads",
    "ffn_hidden": "intermediate_size",
    "ffn_dim": "intermediate_size",
    "max_seq_len": "max_position_embeddings",
    "ctx_len": "max_position_embeddings",
    "norm_eps": "rms_norm_eps",
    "tie_embeddings": "tie_word_embeddings",
}
ROPE_TYPES = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor"),
}
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "intermediate_size",
    "max_position_embeddings",
)
_HEADS = ("ForCausalLM", "ForSequenceClassification", "ForTokenClassification")


def _require_positive(name: str, value: Any, kind: Any = (int, float)) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive {'integer' if kind is int else 'number'}, not {value!r}")


class DecoderConfig(PreTrainedConfig):
    """What the two architectures share. The defaults are RuqLM's."""

    _auto_class = "AutoConfig"
    class_prefix = ""

    vocab_size: int = 8192
    hidden_size: int = 512
    num_hidden_layers: int = 8
    num_attention_heads: int = 8
    num_key_value_heads: int = None  # type: ignore[assignment]  # one for each head
    intermediate_size: int = None  # type: ignore[assignment]  # 8/3 of the width, up to a multiple of 64
    max_position_embeddings: int = 512
    dropout: float = 0.0
    initializer_range: float = 0.02
    tie_word_embeddings: bool = True
    use_cache: bool = True
    pad_token_id: int | None = 0
    bos_token_id: int | None = 1
    eos_token_id: int | list[int] | None = 2

    def __post_init__(self, **kwargs: Any) -> None:
        defaults = {field.name: field.default for field in fields(self)}
        for native in self.attribute_map.keys() & kwargs.keys():
            name, value = self.attribute_map[native], kwargs.pop(native)
            if getattr(self, name) not in (defaults[name], value):
                raise ValueError(f"{native}={value} contradicts {name}={getattr(self, name)}")
            setattr(self, name, value)
        if self.num_key_value_heads is None:
            self.num_key_value_heads = self.num_attention_heads
        if self.intermediate_size is None:
            _require_positive("hidden_size", self.hidden_size, int)
            self.intermediate_size = 64 * math.ceil(self.hidden_size / 24)
        head_dim = kwargs.pop("head_dim", None)
        super().__post_init__(**kwargs)
        self.validate()
        if head_dim not in (None, self.head_dim):
            raise ValueError(f"head_dim is hidden_size / num_attention_heads = {self.head_dim}, not {head_dim}")

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    def validate(self) -> None:
        """Refuse a shape that cannot run, or that would run wrongly."""
        for name in _SIZES:
            _require_positive(name, getattr(self, name), int)
        for whole, part in (("hidden_size", "num_attention_heads"), ("num_attention_heads", "num_key_value_heads")):
            if getattr(self, whole) % getattr(self, part):
                raise ValueError(f"{part} ({getattr(self, part)}) must divide {whole} ({getattr(self, whole)})")
        if not isinstance(self.dropout, (int, float)) or not 0 <= self.dropout < 1:
            raise ValueError(f"dropout must be at least 0 and under 1, not {self.dropout!r}")
        _require_positive(self.attribute_map["norm_eps"], self.norm_eps)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **kwargs: Any) -> Any:
        """Build with the overrides in place. Set afterwards, as the base class does it, they would skip the checks."""
        values = dict(config_dict)
        for key in list(kwargs):
            name = cls.attribute_map.get(key, key)
            if key == "rope_theta":
                values[key] = kwargs.pop(key)
            elif key in ("rope_parameters", "rope_scaling"):  # a new scaling keeps the theta that was trained with
                theta = {k: v for k, v in (values.get("rope_parameters") or {}).items() if k == "rope_theta"}
                values["rope_parameters"] = theta | (kwargs.pop(key) or {})
            elif name in (*_SIZES, "dropout", *cls.attribute_map.values()):
                values[name] = kwargs.pop(key)
        return super().from_dict(values, **kwargs)

    @property
    def code_module(self) -> str:
        return f"modeling_{self.class_prefix.lower()}"

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> None:
        copy_code(self.code_module, save_directory)
        super().save_pretrained(save_directory, *args, **kwargs)

    def to_diff_dict(self) -> dict[str, Any]:
        """What goes into `config.json`: every head is loadable, and Trainer's `use_cache=False` stays behind."""
        saved, prefix = super().to_diff_dict(), f"{self.code_module}.{self.class_prefix}"
        auto_map = {"AutoModel": f"{prefix}Model"} | {f"AutoModel{head}": prefix + head for head in _HEADS}
        auto_map |= saved.get("auto_map", {})
        if auto_map.get("AutoConfig") == f"configuration.{self.class_prefix}Config":
            # Through the model's module: folders with the same config class would all run the code of the first.
            auto_map["AutoConfig"] = f"{prefix}Config"
        return saved | {"auto_map": auto_map, "use_cache": True}


class RuqLMConfig(DecoderConfig):
    """RMSNorm, RoPE and SwiGLU. The defaults give the model of 29,893,120 parameters."""

    model_type = "ruqlm"
    class_prefix = "RuqLM"
    attribute_map = NATIVE_NAMES

    rms_norm_eps: float = 1e-5
    rope_parameters: dict[str, Any] = None  # type: ignore[assignment]  # unscaled, with a theta of 10,000

    def __post_init__(self, **kwargs: Any) -> None:
        self.rope_parameters = dict(kwargs.pop("rope_scaling", None) or self.rope_parameters or {})
        if "rope_theta" in kwargs:
            self.rope_theta = kwargs.pop("rope_theta")
        super().__post_init__(**kwargs)

    @property
    def rope_theta(self) -> float:
        return self.rope_parameters.get("rope_theta", 10000.0)

    @rope_theta.setter
    def rope_theta(self, value: float) -> None:
        self.rope_parameters["rope_theta"] = value

    def validate(self) -> None:
        super().validate()
        if self.head_dim % 2:
            raise ValueError(
                f"head_dim (hidden_size / num_attention_heads) is {self.head_dim}, but RoPE rotates pairs: "
                "it must be even"
            )
        _require_positive("rope_theta", self.rope_theta)
        self.standardize_rope_params()
        kind = self.rope_parameters["rope_type"]
        if kind not in ROPE_TYPES:  # under dynamic and longrope, a token's logits depend on the tokens after it
            raise ValueError(f"rope_type {kind!r} is not supported; rope_parameters takes {', '.join(ROPE_TYPES)}")
        for name in ROPE_TYPES[kind]:
            _require_positive(f"{name} in rope_parameters", self.rope_parameters.get(name))
        if self.rope_parameters.get("partial_rotary_factor", 1) != 1:
            raise ValueError("partial_rotary_factor is not supported: RuqLM rotates the whole head")


class NanoSLMConfig(DecoderConfig):
    """LayerNorm, learned positions and GELU. The defaults give the model of 1,345,792 parameters."""

    model_type = "nanoslm"
    class_prefix = "NanoSLM"
    attribute_map = NATIVE_NAMES | {"norm_eps": "layer_norm_eps"}

    vocab_size: int = 4096
    hidden_size: int = 128
    num_hidden_layers: int = 4
    num_attention_heads: int = 4
    intermediate_size: int = 512
    max_position_embeddings: int = 256
    dropout: float = 0.1
    layer_norm_eps: float = 1e-5

    def __post_init__(self, **kwargs: Any) -> None:
        if foreign := kwargs.keys() & {"rope_theta", "rope_parameters", "rope_scaling", "rms_norm_eps"}:
            raise ValueError(f"{min(foreign)} belongs to RuqLM; NanoSLM has learned positions and LayerNorm")
        super().__post_init__(**kwargs)

    def validate(self) -> None:
        super().validate()
        if self.num_key_value_heads != self.num_attention_heads:
            raise ValueError("num_key_value_heads must equal num_attention_heads: NanoSLM has no grouped queries")
