"""Analyses of the n-gram study. Each fit is made for each seed, and reported with its interval."""
