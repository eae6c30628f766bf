"""Describing, checking, judging and wording a claim."""
