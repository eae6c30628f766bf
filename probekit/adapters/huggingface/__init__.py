"""Hugging Face models: how to call them, follow their own `generate`, and give them a prefix."""
