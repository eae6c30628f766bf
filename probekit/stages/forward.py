"""The `forward` stage."""

from probekit.stages.stage import Stage


class Forward(Stage):
    """Pass each example through the model, for the probes to read."""
