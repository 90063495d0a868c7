"""Map weights and constructor arguments between the native RuqLM and NanoSLM classes and ours."""

import logging
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedConfig, PreTrainedModel

from ruqlm_base.errors import RuqLMError

from ..models import NanoSLMConfig, RuqLMConfig
from .weights import EMBEDDING, HEAD, Weights, check_tensors, empty_model, fill, listing

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Layout:
    """How one native class names things. A native module with several of our names is those, stacked by rows."""

    name: str
    config_class: type[PreTrainedConfig]
    head: str
    outer: dict[str, str]
    block: dict[str, tuple[str, ...]]
    arguments: tuple[str, ...]
    defaults: dict[str, Any]  # of the arguments that leave no trace in the weights


RUQLM = Layout(
    name="RuqLM",
    config_class=RuqLMConfig,
    head="lm_head.weight",
    outer={"tok_emb": "model.embed_tokens", "norm": "model.norm", "lm_head": "lm_head"},
    block={
        "attn_norm": ("input_layernorm",),
        "attn.wq": ("self_attn.q_proj",),
        "attn.wk": ("self_attn.k_proj",),
        "attn.wv": ("self_attn.v_proj",),
        "attn.wo": ("self_attn.o_proj",),
        "ffn_norm": ("post_attention_layernorm",),
        "ffn.w_gate": ("mlp.gate_proj",),
        "ffn.w_up": ("mlp.up_proj",),
        "ffn.w_down": ("mlp.down_proj",),
    },
    arguments=(
        *("vocab_size", "d_model", "n_layers", "n_heads", "n_kv_heads", "ffn_hidden"),
        *("max_seq_len", "rope_theta", "norm_eps", "dropout", "tie_embeddings"),
    ),
    defaults={"max_seq_len": 512, "rope_theta": 10000.0, "norm_eps": 1e-5, "dropout": 0.0},
)
NANOSLM = Layout(
    name="NanoSLM",
    config_class=NanoSLMConfig,
    head="head.weight",
    outer={
        "tok_emb": "model.embed_tokens",
        "pos_emb": "model.embed_positions",
        "ln_f": "model.norm",
        "head": "lm_head",
    },
    block={
        "ln1": ("input_layernorm",),
        "attn.qkv": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
        "attn.proj": ("self_attn.o_proj",),
        "ln2": ("post_attention_layernorm",),
        "mlp.fc1": ("mlp.up_proj",),
        "mlp.fc2": ("mlp.down_proj",),
    },
    arguments=("vocab_size", "d_model", "n_heads", "n_layers", "ffn_dim", "ctx_len", "dropout"),
    defaults={"dropout": 0.1},
)
_OTHER_MODELS = {
    "lora_A": "a LoRA adapter; merge it into its model first",
    "self_attn.q_proj": "a transformers model of Llama's layout; name its folder, where config.json gives its shape",
    "attn.c_attn": "a GPT-2 or nanoGPT model",
    "attention.wq": "a Llama in the layout of Meta or llama2.c; use its transformers version",
    "encoder.layer.": "a BERT-like encoder",
}
_EMBEDDING = "tok_emb.weight"
_BLOCK = re.compile(r"blocks\.(\d{1,4})\.(.+)\.\w+", re.ASCII)


def from_native(state_dict: Mapping[str, Tensor], args: Mapping[str, Any]) -> PreTrainedModel:
    """Build a causal language model from a native state dict and its constructor arguments.

    Only `n_heads` is needed: the shapes give what they can, and the rest takes the native defaults, with a note.
    """
    layout, tensors = find_layout(state_dict), dict(state_dict)
    given = {name: value for name, value in args.items() if value is not None}
    tied = _complete_tie(layout, tensors, given.get("tie_embeddings"))
    measured = _measure(layout, tensors, given)
    assumed = {name: value for name, value in layout.defaults.items() if name not in given}
    settings = {name: given[name] for name in layout.arguments if name in given} | assumed | measured
    try:
        config = layout.config_class(**settings | {"tie_embeddings": tied})
    except ValueError as error:
        raise RuqLMError(f"the arguments describe no {layout.name}: {error}") from error
    model = empty_model(config)
    check_tensors(tensors, _native_weights(layout, model))
    weights: Weights = {}
    for native, ours in _names(layout, model).items():
        for name, part in zip(ours, tensors[native].chunk(len(ours)), strict=True):
            weights[name] = torch.empty(part.shape, dtype=torch.float32).copy_(part.detach())
    if assumed:
        logger.warning("assumed the native defaults %s", ", ".join(f"{name}={x}" for name, x in assumed.items()))
    return fill(model, weights)


def to_native(model: PreTrainedModel) -> dict[str, Any]:
    """The checkpoint `{"model": state_dict, "args": {...}}` that the native classes load strictly."""
    config = model.config
    layout = NANOSLM if config.model_type == "nanoslm" else RUQLM
    if layout is NANOSLM and not config.tie_word_embeddings:
        raise RuqLMError("the native NanoSLM always ties its head, and this model's is untied; use --format stock")
    if layout is NANOSLM and config.layer_norm_eps != 1e-5:
        raise RuqLMError(f"the native NanoSLM has no layer_norm_eps={config.layer_norm_eps}; use --format stock")
    if layout is RUQLM and (scaling := config.rope_parameters["rope_type"]) != "default":
        raise RuqLMError(f"the native RuqLM has no {scaling} RoPE scaling; use --format stock")
    args = {name: getattr(config, name) for name in layout.arguments}
    return {"model": {name: tensor.cpu() for name, tensor in _native_weights(layout, model).items()}, "args": args}


def find_layout(names: Iterable[str]) -> Layout:
    """Tell the two architectures apart by their blocks' names."""
    names = list(names)
    modules = {match[2] for name in names if (match := _BLOCK.fullmatch(name))}
    layout = max(RUQLM, NANOSLM, key=lambda layout: len(modules & layout.block.keys()))
    if 2 * len(modules & layout.block.keys()) <= len(layout.block):
        kinds = (kind for mark, kind in _OTHER_MODELS.items() if any(mark in name for name in names))
        kind = next(kinds, f"another architecture, with {listing(names, 3)}")
        raise RuqLMError(f"it is not a native RuqLM or NanoSLM, but {kind}")
    return layout


def _names(layout: Layout, model: PreTrainedModel) -> dict[str, list[str]]:
    """Each native tensor's name, with the names of its parts here."""
    modules = {native: [ours] for native, ours in layout.outer.items()}
    for layer in range(model.config.num_hidden_layers):
        for native, parts in layout.block.items():
            modules[f"blocks.{layer}.{native}"] = [f"model.layers.{layer}.{part}" for part in parts]
    present = model.state_dict()
    return {
        f"{native}.{kind}": [f"{part}.{kind}" for part in parts]
        for native, parts in modules.items()
        for kind in ("weight", "bias")
        if f"{parts[0]}.{kind}" in present
    }


def _native_weights(layout: Layout, model: PreTrainedModel) -> Weights:
    weights = model.state_dict()
    if model.config.tie_word_embeddings:
        weights[HEAD] = weights[EMBEDDING]
    return {
        native: weights[ours[0]] if len(ours) == 1 else torch.cat([weights[name] for name in ours])
        for native, ours in _names(layout, model).items()
    }


def _complete_tie(layout: Layout, tensors: Weights, stated: Any) -> bool:
    """Decide whether the head is tied, and if so add whichever of its two names the saver left out."""
    present = [tensors[name] for name in (_EMBEDDING, layout.head) if name in tensors]
    if not present:
        raise RuqLMError(f"missing tensors: {_EMBEDDING}, {layout.head}")
    first, last = present[0], present[-1]
    same = first.shape == last.shape and (torch.equal(first, last) or bool(first.isnan().any() | last.isnan().any()))
    if stated is not None and stated not in (True, False):
        raise RuqLMError(f"tie_embeddings is {stated!r}, not true or false")
    if stated and not same:
        raise RuqLMError(f"the arguments say tie_embeddings=True, but {layout.head} differs from {_EMBEDDING}")
    tied = same if stated is None else bool(stated)
    if tied and stated is None and len(present) == 1 and layout is RUQLM:
        logger.warning("assumed tie_embeddings=True: only one of %s and %s is stored", _EMBEDDING, layout.head)
    if tied:
        tensors.setdefault(_EMBEDDING, first)
        tensors.setdefault(layout.head, first)
    return tied


def _measure(layout: Layout, tensors: Weights, given: Mapping[str, Any]) -> dict[str, int]:
    """The arguments that the shapes fix. Any that were also given must agree."""

    def size(pattern: str, axis: int) -> int:
        """The commonest size among like tensors, so that one damaged layer is blamed rather than all the others."""
        sizes = [x.shape[axis] for name, x in tensors.items() if re.fullmatch(pattern, name) and x.ndim == 2]
        if not sizes:
            raise RuqLMError(f"missing or misshapen tensors: {pattern.replace('.*', '.N')}")
        return max(sizes, key=sizes.count)

    layers = 1 + max(int(match[1]) for name in tensors if (match := _BLOCK.fullmatch(name)))
    table = _EMBEDDING if _EMBEDDING in tensors else layout.head
    measured = {"vocab_size": size(table, 0), "d_model": size(table, 1), "n_layers": layers}
    if layout is NANOSLM:
        measured |= {"ffn_dim": size("blocks.*.mlp.fc1.weight", 0), "ctx_len": size("pos_emb.weight", 0)}
    else:
        measured["ffn_hidden"] = size("blocks.*.ffn.w_up.weight", 0)
    _check_agreement(measured, given)

    heads, width = given.get("n_heads"), measured["d_model"]
    if heads is None:
        raise RuqLMError("it stores no head count, and the weights don't tell it; pass --n-heads")
    if type(heads) is not int or heads < 1 or width % heads:
        raise RuqLMError(f"n_heads={heads!r} does not divide the width, {width}")
    if layout is RUQLM:
        keys = size("blocks.*.attn.wk.weight", 0)
        if keys * heads % width:
            raise RuqLMError(f"n_heads={heads} makes heads {width // heads} wide, but the keys are {keys} wide in all")
        measured["n_kv_heads"] = keys * heads // width
        _check_agreement(measured, given)
    return measured


def _check_agreement(measured: Mapping[str, int], given: Mapping[str, Any]) -> None:
    for name, value in measured.items():
        if given.get(name, value) != value:
            raise RuqLMError(f"the arguments say {name}={given[name]!r}, but the weights have {value}")
