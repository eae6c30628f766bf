"""Finding a model's anatomy by running it on a short input, and verifying it by editing."""
