"""What the intervention `sae` must know of an autoencoder: its settings, sites and code."""
