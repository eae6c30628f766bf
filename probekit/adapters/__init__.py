"""How each kind of model is loaded, called and taken apart, and how inputs become tensors."""
