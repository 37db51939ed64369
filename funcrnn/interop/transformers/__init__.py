"""Hugging Face Transformers: the folders that `save_pretrained` writes."""
