"""Corpora: running text as shuffled rows of tokens, in the splits `train` and `validation`."""
