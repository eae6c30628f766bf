"""Pretrained models and tokenizers, from the Hugging Face hub or a folder."""
