"""The ways to exercise a model: `train`, `forward` and `generate`."""
