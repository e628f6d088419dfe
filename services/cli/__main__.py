"""`python -m sluice.services.cli`: the `sluice` command."""

from sluice.services.cli.main import main

main()
