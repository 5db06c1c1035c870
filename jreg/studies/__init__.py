"""The scripts behind `jreg reproduce`. Each stands alone, and uses only the public interface.

A script has a function `study(source, **size)` that returns a `reproducing.Writeup`, the sizes
`QUICK` and `FULL`, and a docstring whose first line says what it asks.
"""

NAMES = (
    "regularisers",
    "subnetworks",
    "optimisers",
    "search",
    "early-stopping",
    "ensembles",
    "sharing",
    "sparse",
    "adversarial",
    "tangents",
)
