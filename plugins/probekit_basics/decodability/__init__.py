"""Linear decodability: the probe, its cross-validation and its chart."""
