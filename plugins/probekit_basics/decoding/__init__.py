"""Decode sweeps: measures of generated texts, and analyses of them along a knob."""
