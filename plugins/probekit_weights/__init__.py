"""LoRA, edits of weights, and export to folders that transformers or PEFT loads."""

from probekit_weights.exporting import export

__all__ = ["export"]
