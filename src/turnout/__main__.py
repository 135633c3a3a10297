"""`python -m turnout` is the `turnout` command."""

from turnout.tools.cli import main

main()
