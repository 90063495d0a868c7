"""The models. Saving one copies its files into the folder, where they run on torch and transformers alone."""

from .configuration import NanoSLMConfig, RuqLMConfig
from .modeling_nanoslm import (
    NanoSLMForCausalLM,
    NanoSLMForSequenceClassification,
    NanoSLMForTokenClassification,
    NanoSLMModel,
)
from .modeling_ruqlm import RuqLMForCausalLM, RuqLMForSequenceClassification, RuqLMForTokenClassification, RuqLMModel

__all__ = [
    "NanoSLMConfig",
    "NanoSLMForCausalLM",
    "NanoSLMForSequenceClassification",
    "NanoSLMForTokenClassification",
    "NanoSLMModel",
    "RuqLMConfig",
    "RuqLMForCausalLM",
    "RuqLMForSequenceClassification",
    "RuqLMForTokenClassification",
    "RuqLMModel",
]
