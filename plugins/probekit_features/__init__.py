"""Directions, subspaces and SAE features: find one, test it, take it away."""

from probekit_features.control_vector import save_control_vector

__all__ = ["save_control_vector"]
