"""RuqLM and NanoSLM as transformers models. Importing the package registers them with the Auto classes."""
