"""Write a folder that stock transformers loads as Llama or GPT-2, with no code of ours."""

import copy
import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import GPT2Config, LlamaConfig, PreTrainedConfig, PreTrainedModel

from .llama import SHARED_FIELDS
from .weights import EMBEDDING, HEAD, Weights


def write_stock(model: PreTrainedModel, folder: Path, dtype: torch.dtype) -> None:
    """Write the weights and settings of a `LlamaForCausalLM` or a `GPT2LMHeadModel`."""
    weights = {name: tensor.to(dtype).contiguous() for name, tensor in stock_weights(model).items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    write_settings(model, folder, dtype=dtype)


def write_settings(model: PreTrainedModel, folder: Path, **extra: object) -> None:
    """Write the stock `config.json`, with any extra fields, and `generation_config.json`."""
    config = _gpt2_config(model.config) if model.config.model_type == "nanoslm" else _llama_config(model.config)
    config.update(extra)
    fields = json.loads(config.to_json_string())
    if rope := fields.get("rope_parameters"):
        # Tools built on transformers 4 read only these two, and would fall back to a plain RoPE of base 10000.
        fields["rope_theta"] = rope["rope_theta"]
        if rope["rope_type"] != "default":
            fields["rope_scaling"] = rope
    (folder / "config.json").write_text(json.dumps(fields, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    generation = copy.deepcopy(model.generation_config)
    generation.use_cache = True
    generation.to_json_file(folder / "generation_config.json")


def stock_weights(model: PreTrainedModel) -> Weights:
    """The tensors under their stock names, with a tied head left out."""
    weights = model.state_dict()
    if model.config.tie_word_embeddings:
        del weights[HEAD]
    return _gpt2_weights(weights, model.config.num_hidden_layers) if model.config.model_type == "nanoslm" else weights


def _llama_config(config: PreTrainedConfig) -> LlamaConfig:
    fields = {name: copy.deepcopy(getattr(config, name)) for name in SHARED_FIELDS}
    return LlamaConfig(**fields, attention_dropout=config.dropout, architectures=["LlamaForCausalLM"])


def _gpt2_config(config: PreTrainedConfig) -> GPT2Config:
    shared = ("vocab_size", "tie_word_embeddings", "pad_token_id", "bos_token_id", "eos_token_id")
    return GPT2Config(
        **{name: getattr(config, name) for name in shared},
        **dict.fromkeys(("embd_pdrop", "attn_pdrop", "resid_pdrop"), config.dropout),
        n_positions=config.max_position_embeddings,
        n_embd=config.hidden_size,
        n_layer=config.num_hidden_layers,
        n_head=config.num_attention_heads,
        n_inner=config.intermediate_size,
        layer_norm_epsilon=config.layer_norm_eps,
        activation_function="gelu",  # the exact one; GPT-2's default is the tanh approximation
        architectures=["GPT2LMHeadModel"],
    )


def _gpt2_weights(ours: Weights, layers: int) -> Weights:
    weights = {
        "transformer.wte.weight": ours[EMBEDDING],
        "transformer.wpe.weight": ours["model.embed_positions.weight"],
    }
    norms = {"transformer.ln_f": "model.norm"}
    for index in range(layers):
        block, layer = f"transformer.h.{index}", f"model.layers.{index}"
        norms |= {f"{block}.ln_1": f"{layer}.input_layernorm", f"{block}.ln_2": f"{layer}.post_attention_layernorm"}
        for name, parts in {
            "attn.c_attn": ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
            "attn.c_proj": ("self_attn.o_proj",),
            "mlp.c_fc": ("mlp.up_proj",),
            "mlp.c_proj": ("mlp.down_proj",),
        }.items():
            matrix = torch.cat([ours[f"{layer}.{part}.weight"] for part in parts])
            # GPT-2 stores [in, out], and always has a bias.
            weights |= {f"{block}.{name}.weight": matrix.T, f"{block}.{name}.bias": matrix.new_zeros(len(matrix))}
    weights |= {f"{name}.{kind}": ours[f"{own}.{kind}"] for name, own in norms.items() for kind in ("weight", "bias")}
    return weights | ({HEAD: ours[HEAD]} if HEAD in ours else {})
