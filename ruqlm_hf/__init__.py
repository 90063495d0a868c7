"""RuqLM and NanoSLM as transformers models. Importing the package registers them with the Auto classes."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from ruqlm_base.errors import RuqLMError

from .models import (
    NanoSLMConfig,
    NanoSLMForCausalLM,
    NanoSLMForSequenceClassification,
    NanoSLMForTokenClassification,
    NanoSLMModel,
    RuqLMConfig,
    RuqLMForCausalLM,
    RuqLMForSequenceClassification,
    RuqLMForTokenClassification,
    RuqLMModel,
)
from .presets import preset
from .registration import register

if TYPE_CHECKING:
    from .convert import convert_checkpoint, export_model
    from .data import read_documents, train_tokenizer
    from .data.tokenizer import load_tokenizer
    from .decoding.text import generate_text
    from .hub import push_model
    from .loading import load_model
    from .training.arguments import RuqLMTrainingArguments
    from .training.evaluation import evaluate_model
    from .training.run import train_model
    from .training.sweep import run_sweep
    from .training.trainer import RuqLMTrainer

__version__ = "0.1.0"
__all__ = [
    "NanoSLMConfig",
    "NanoSLMForCausalLM",
    "NanoSLMForSequenceClassification",
    "NanoSLMForTokenClassification",
    "NanoSLMModel",
    "RuqLMConfig",
    "RuqLMError",
    "RuqLMForCausalLM",
    "RuqLMForSequenceClassification",
    "RuqLMForTokenClassification",
    "RuqLMModel",
    "RuqLMTrainer",
    "RuqLMTrainingArguments",
    "convert_checkpoint",
    "evaluate_model",
    "export_model",
    "generate_text",
    "load_model",
    "load_tokenizer",
    "preset",
    "push_model",
    "read_documents",
    "run_sweep",
    "train_model",
    "train_tokenizer",
]

# Imported on first use, so that a program which only generates does not load Trainer or the file readers.
_LAZY = {
    "RuqLMTrainer": ".training.trainer",
    "RuqLMTrainingArguments": ".training.arguments",
    "convert_checkpoint": ".convert",
    "evaluate_model": ".training.evaluation",
    "export_model": ".convert",
    "generate_text": ".decoding.text",
    "load_tokenizer": ".data.tokenizer",
    "load_model": ".loading",
    "push_model": ".hub",
    "read_documents": ".data",
    "run_sweep": ".training.sweep",
    "train_model": ".training.run",
    "train_tokenizer": ".data",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name], __name__), name)


register()
