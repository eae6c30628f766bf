"""Analyses that draw a metric against steps or settings."""
