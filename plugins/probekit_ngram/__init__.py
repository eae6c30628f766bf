"""Hashed n-gram tables and the train/validation gap that they open."""
