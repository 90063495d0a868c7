"""The stack of blocks, and how every model here is initialised and saved."""

import os
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache, PreTrainedModel, initialization
from transformers.modeling_outputs import BaseModelOutputWithPast
from transformers.utils.output_capturing import capture_outputs

from .configuration import DecoderConfig
from .layers import Attention, Block
from .masking import causal_mask, default_positions
from .remote_code import check_room
from .rotary import Rotation


class DecoderPreTrainedModel(PreTrainedModel):
    base_model_prefix = "model"
    supports_gradient_checkpointing = True
    _no_split_modules = ["Block"]
    _skip_keys_device_placement = ["cache", "past_key_values"]
    _supports_sdpa = True
    _supports_attention_backend = True
    _can_compile_fullgraph = True
    _can_record_outputs = {"hidden_states": Block, "attentions": Attention}

    def _init_weights(self, module: nn.Module) -> None:
        if isinstance(module, (nn.Linear, nn.Embedding)):
            initialization.normal_(module.weight, std=self.config.initializer_range * getattr(module, "init_scale", 1))
        elif isinstance(module, (nn.RMSNorm, nn.LayerNorm)):
            initialization.ones_(module.weight)
        if getattr(module, "bias", None) is not None:
            initialization.zeros_(module.bias)

    def save_pretrained(self, save_directory: str | os.PathLike[str], *args: Any, **kwargs: Any) -> Any:
        check_room(self.config.code_module, save_directory)
        self.record_untying()
        return super().save_pretrained(save_directory, *args, **kwargs)

    def record_untying(self) -> None:
        """An adapter's merge can part the head from the embedding. The config must then stop calling them tied."""
        head, embedding = self.get_output_embeddings(), self.get_input_embeddings()
        plain = type(head) is nn.Linear and type(embedding) is nn.Embedding
        if plain and head.weight is not embedding.weight and not head.weight.is_meta:
            self.config.tie_word_embeddings = False
            self.all_tied_weights_keys.pop("lm_head.weight", None)


class Backbone(DecoderPreTrainedModel):
    """Token ids in, hidden states out. An architecture chooses the norm, the feed-forward and `place`."""

    _auto_class = "AutoModel"
    norm_class: type[nn.Module]
    mlp_class: type[nn.Module]

    def __init__(self, config: DecoderConfig) -> None:
        config.validate()
        super().__init__(config)
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.dropout = nn.Dropout(config.dropout)
        self.layers = nn.ModuleList(
            Block(config, index, self.norm_class, self.mlp_class) for index in range(config.num_hidden_layers)
        )
        self.norm = self.norm_class(config.hidden_size, eps=config.norm_eps)

    def place(self, embeds: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        """Tell the tokens their positions: in the embeddings, or as a rotation for attention."""
        raise NotImplementedError

    @capture_outputs
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        cache: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        use_cache: bool | None = None,
        past_key_values: Cache | None = None,
        **kwargs: Any,
    ) -> BaseModelOutputWithPast:
        if (input_ids is None) == (inputs_embeds is None):
            raise ValueError("pass exactly one of input_ids and inputs_embeds")
        x = self.embed_tokens(input_ids) if inputs_embeds is None else inputs_embeds

        cache = past_key_values if cache is None else cache
        recomputed = self.layers[0].gradient_checkpointing and self.training and torch.is_grad_enabled()
        if cache is None and not recomputed and (self.config.use_cache if use_cache is None else use_cache):
            cache = DynamicCache()

        mask = causal_mask(self.config, x, attention_mask, cache, position_ids)
        if position_ids is None:
            position_ids = default_positions(x, attention_mask, cache)
        x, rotation = self.place(x, position_ids)
        x = self.dropout(x)
        for block in islice(self.layers, self.config.num_hidden_layers):  # an early-exit draft lowers the count
            x = block(x, mask=mask, rotation=rotation, cache=cache, position_ids=position_ids, **kwargs)
        return BaseModelOutputWithPast(last_hidden_state=self.norm(x), cache=cache)
