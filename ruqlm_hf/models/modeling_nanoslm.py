"""NanoSLM: LayerNorm, learned positions and GELU."""

import torch
from torch import Tensor, nn

from .backbone import Backbone
from .configuration import NanoSLMConfig
from .heads import CausalLM, SequenceClassifier, TokenClassifier
from .layers import GeluMLP


class NanoSLMModel(Backbone):
    config: NanoSLMConfig
    norm_class, mlp_class = nn.LayerNorm, GeluMLP

    def __init__(self, config: NanoSLMConfig) -> None:
        super().__init__(config)
        self.embed_positions = nn.Embedding(config.max_position_embeddings, config.hidden_size)
        self.post_init()

    def place(self, embeds: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        context = self.config.max_position_embeddings
        if not torch.compiler.is_compiling() and (needed := int(positions.max()) + 1) > context:
            raise ValueError(f"{needed} tokens do not fit NanoSLM's max_position_embeddings of {context}")
        return embeds + self.embed_positions(positions).to(embeds.device), None


class NanoSLMForCausalLM(CausalLM):
    config: NanoSLMConfig
    backbone_class = NanoSLMModel
    sampling = {"temperature": 1.0, "top_k": 0}


class NanoSLMForSequenceClassification(SequenceClassifier):
    config: NanoSLMConfig
    backbone_class = NanoSLMModel


class NanoSLMForTokenClassification(TokenClassifier):
    config: NanoSLMConfig
    backbone_class = NanoSLMModel
