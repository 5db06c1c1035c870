"""The built-in recipes: that of configs (see docs/configs.md), and that of tables."""

from jreg.standard.building import recipe
from jreg.standard.tabular import table_recipe

__all__ = ["recipe", "table_recipe"]
