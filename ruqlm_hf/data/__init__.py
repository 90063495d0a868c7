"""From files to documents, a tokenizer and packed rows of tokens."""

from .reader import read_documents
from .tokenizer import train_tokenizer

__all__ = ["read_documents", "train_tokenizer"]
