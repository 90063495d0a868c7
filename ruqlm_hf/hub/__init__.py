"""Model cards, and publishing on the Hugging Face Hub."""

from .push import push_model

__all__ = ["push_model"]
