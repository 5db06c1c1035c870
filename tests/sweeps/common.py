import itertools

import chex
import pandas as pd

import jreg
from tests import toys

SETTINGS = toys.settings(lr=[0.02, 0.3])


def sweep(seeds=3, settings=SETTINGS, **options):
    members = jreg.population(settings, seeds=seeds, resample=jreg.Bootstrap())
    return toys.fit(members, **{"epochs": 8, "patience": 2, "report": False} | options)


def stopping_after(count, error=KeyboardInterrupt):
    """A `progress` that raises at its call number `count`."""
    calls = itertools.count(1)

    def progress(done, total):
        if next(calls) == count:
            raise error

    return progress


def assert_equal(run, expected):
    pd.testing.assert_frame_equal(run.members, expected.members, check_exact=True)
    pd.testing.assert_frame_equal(run.history, expected.history, check_exact=True)
    for member, (own, other) in enumerate(zip(run.trained, expected.trained, strict=True)):
        chex.assert_trees_all_equal(own.variables, other.variables)
        chex.assert_trees_all_equal(run.snapshots(member), expected.snapshots(member))


def contents(folder):
    return {str(p): p.read_bytes() for p in folder.rglob("*") if p.is_file() and p.name != "lock"}
