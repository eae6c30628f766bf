"""`python -m probekit`."""

from probekit.cli import main

main(prog_name="probekit")
