"""Running a wrapped model: passes, donors, decoding, and the work that cells share."""
