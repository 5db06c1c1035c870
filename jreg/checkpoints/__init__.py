"""A run that is under way, in its folder. docs/resuming.md describes the format."""

from jreg.checkpoints.overview import Status, status

__all__ = ["Status", "status"]
