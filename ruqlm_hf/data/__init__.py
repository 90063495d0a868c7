"""From files to documents, a tokenizer and packed rows of tokens."""
