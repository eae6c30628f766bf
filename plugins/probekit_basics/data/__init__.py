"""Data sets: tables with one example in each row, and corpora."""
