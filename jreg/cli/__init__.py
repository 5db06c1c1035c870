"""The command line."""

from jreg.cli.program import main

__all__ = ["main"]
