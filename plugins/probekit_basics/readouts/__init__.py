"""Probes of the logits of a forward pass."""
