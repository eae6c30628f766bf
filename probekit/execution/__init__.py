"""From cells to jobs, and running them here, in worker processes or on Ray."""
