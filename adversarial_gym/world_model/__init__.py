"""A learnt model of an env: its tokenizer, its Transformer and their training."""
