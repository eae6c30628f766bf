"""LoRA, edits of weights, and export."""
