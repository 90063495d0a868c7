"""Read a model's parameters in place, after checking that its modules do only what the kernel does."""

import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_modules

from ..models import NanoSLMForCausalLM, NanoSLMModel, RuqLMForCausalLM, RuqLMModel
from ..models.layers import Attention, Block, GeluMLP, RMSNorm, SwiGLU

# The methods that decide what a step computes. A subclass or an instance that replaces one takes the stock loop.
_STEP_METHODS = ("forward", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation", "_prefill")
_MAX_LAYERS = 1000  # the kernel numbers its operations in 15 bits


class Unsupported(Exception):
    """The kernel cannot give exactly what the stock loop would. The message says why."""


class Norm(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    epsilon: float


class Layer(NamedTuple):
    attention_norm: Norm
    qkv: tuple[Tensor, ...]
    output: Tensor
    mlp_norm: Norm
    gate: Tensor | None
    up: Tensor
    down: Tensor


@dataclass(frozen=True)
class Weights:
    """Contiguous fp32 views of the parameters, taken anew for each call, so that no change to them goes unseen."""

    config: Any
    embedding: Tensor
    positions: Tensor | None
    layers: list[Layer]
    norm: Norm
    head: Tensor
    dtype: torch.dtype  # the model's own
    int8: bool


def read_weights(model: Any, int8: bool) -> Weights:
    """The weights of a plain model on the CPU, or `Unsupported`."""
    config, nano = model.config, isinstance(model, NanoSLMForCausalLM)
    _check_surroundings(model, NanoSLMForCausalLM if nano else RuqLMForCausalLM)
    width, vocab, inner = config.hidden_size, config.vocab_size, config.intermediate_size
    heads, head_dim = config.num_attention_heads, config.head_dim
    kv_width = config.num_key_value_heads * head_dim
    if heads * head_dim != width or heads % config.num_key_value_heads or (head_dim % 2 and not nano):
        raise Unsupported("the config's heads do not fit its width")
    if config.num_hidden_layers > _MAX_LAYERS:
        raise Unsupported(f"the model has more than {_MAX_LAYERS} layers")

    def view(module: nn.Module, name: str, *shape: int) -> Tensor:
        tensor = module._parameters.get(name)
        if type(tensor) not in (nn.Parameter, Tensor) or tensor is None or tensor.layout != torch.strided:
            raise Unsupported("a weight is quantised, sharded or computed")
        if not tensor.is_cpu or not (tensor.dtype == torch.float32 or (int8 and tensor.is_floating_point())):
            raise Unsupported(f"the model is {tensor.dtype} on {tensor.device}")
        if tensor.shape != shape:
            raise Unsupported("a weight's shape differs from the config's")
        return tensor.data if tensor.dtype == torch.float32 and tensor.is_contiguous() else tensor.float().contiguous()

    def matrix(parent: nn.Module, name: str, rows: int, columns: int, kind: type = nn.Linear) -> Tensor:
        module = _child(parent, name, kind)
        if module._parameters.get("bias") is not None or (kind is nn.Embedding and module.max_norm is not None):
            raise Unsupported(f"{name} was given a bias or a norm")
        return view(module, "weight", rows, columns)

    def norm(parent: nn.Module, name: str) -> Norm:
        module = _child(parent, name, nn.LayerNorm if nano else RMSNorm)
        epsilon = torch.finfo(torch.float32).eps if module.eps is None else module.eps
        return Norm(view(module, "weight", width), view(module, "bias", width) if nano else None, epsilon)

    def layer(block: nn.Module) -> Layer:
        attention, mlp = _child(block, "self_attn", Attention), _child(block, "mlp", GeluMLP if nano else SwiGLU)
        _child(block, "dropout", nn.Dropout)
        sizes = {"q_proj": width, "k_proj": kv_width, "v_proj": kv_width}
        return Layer(
            norm(block, "input_layernorm"),
            tuple(matrix(attention, name, rows, width) for name, rows in sizes.items()),
            matrix(attention, "o_proj", width, width),
            norm(block, "post_attention_layernorm"),
            None if nano else matrix(mlp, "gate_proj", inner, width),
            matrix(mlp, "up_proj", inner, width),
            matrix(mlp, "down_proj", width, inner),
        )

    backbone = _child(model, "model", NanoSLMModel if nano else RuqLMModel)
    _child(backbone, "dropout", nn.Dropout)
    blocks = _child(backbone, "layers", nn.ModuleList)
    layers = [layer(_child(blocks, name, Block)) for name in blocks._modules]
    if [block.self_attn.layer_idx for block in blocks] != list(range(config.num_hidden_layers)):
        raise Unsupported("layers were removed or repeated")
    return Weights(
        config,
        matrix(backbone, "embed_tokens", vocab, width, nn.Embedding),
        matrix(backbone, "embed_positions", config.max_position_embeddings, width, nn.Embedding) if nano else None,
        layers,
        norm(backbone, "norm"),
        matrix(model, "lm_head", vocab, width),
        model.lm_head.weight.dtype,
        int8,
    )


def _check_surroundings(model: Any, base: type) -> None:
    if os.environ.get("RUQLM_KERNEL") == "0" or os.environ.get("NUMBA_DISABLE_JIT", "0") != "0":
        raise Unsupported("RUQLM_KERNEL=0 or NUMBA_DISABLE_JIT switches it off")
    if any(getattr(getattr(model, name), "__func__", None) is not getattr(base, name) for name in _STEP_METHODS):
        raise Unsupported("the model is wrapped or overridden; merge an adapter first")
    if torch_modules._global_forward_hooks or torch_modules._global_forward_pre_hooks or _hooked(model):
        raise Unsupported("the model has hooks")
    if torch.is_autocast_enabled("cpu") or model.config._attn_implementation not in ("sdpa", "eager"):
        raise Unsupported("autocast or a custom attention is on")
    if getattr(model.config, "is_causal", True) is False:
        raise Unsupported("the config asks for attention to later tokens")


def _child(parent: nn.Module, name: str, kind: type) -> Any:
    module = parent._modules.get(name)
    if module is None or type(module) is not kind or "forward" in module.__dict__:
        raise Unsupported(f"{name} is wrapped or replaced; merge an adapter first")
    if _hooked(module):
        raise Unsupported(f"{name} has hooks")
    return module


def _hooked(module: nn.Module) -> bool:
    if not module._forward_hooks:
        return bool(module._forward_pre_hooks)
    return bool(module._forward_pre_hooks) or not all(map(_changes_nothing, module._forward_hooks.values()))


def _changes_nothing(hook: Any) -> bool:
    """transformers leaves its own hooks on a model after a request for hidden states, or gradient checkpointing."""
    origin, name = getattr(hook, "__module__", None), getattr(hook, "__qualname__", "")
    return origin == "transformers.utils.output_capturing" or name.startswith("PreTrainedModel.enable_input_require_")
