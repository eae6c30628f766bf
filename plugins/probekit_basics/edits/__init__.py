"""Interventions that replace, scale, shift or skip activations."""
