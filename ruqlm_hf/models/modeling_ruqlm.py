"""RuqLM: RMSNorm, RoPE, SwiGLU and grouped-query attention."""

from torch import Tensor

from .backbone import Backbone
from .configuration import RuqLMConfig
from .heads import CausalLM, SequenceClassifier, TokenClassifier
from .layers import RMSNorm, SwiGLU, product_dtype
from .rotary import Rotation, rotation


class RuqLMModel(Backbone):
    config: RuqLMConfig
    norm_class, mlp_class = RMSNorm, SwiGLU

    def __init__(self, config: RuqLMConfig) -> None:
        super().__init__(config)
        self.post_init()

    def place(self, embeds: Tensor, positions: Tensor) -> tuple[Tensor, Rotation]:
        return embeds, rotation(self.config, positions, product_dtype(embeds))


class RuqLMForCausalLM(CausalLM):
    config: RuqLMConfig
    backbone_class = RuqLMModel
    sampling = {"temperature": 0.8, "top_k": 50}


class RuqLMForSequenceClassification(SequenceClassifier):
    config: RuqLMConfig
    backbone_class = RuqLMModel


class RuqLMForTokenClassification(TokenClassifier):
    config: RuqLMConfig
    backbone_class = RuqLMModel
