"""Bring checkpoints in from the native code and from Llama, and export models to other runtimes."""

from .exporting import export_model
from .importing import convert_checkpoint

__all__ = ["convert_checkpoint", "export_model"]
