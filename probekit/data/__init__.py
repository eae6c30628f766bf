"""Examples, splits and tokenizers, as the rest of probekit sees them."""
