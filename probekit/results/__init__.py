"""Results: their tables, the verdicts on claims, and the folder that keeps them."""
