"""Bring checkpoints in from the native code and from Llama, and export models to other runtimes."""
