"""Judging by a rubric: its text and answers, and the local or served model that reads it."""
