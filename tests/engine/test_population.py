import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jreg
from jreg.training import resampling


def test_a_grid_is_a_plain_list_of_dicts():
    assert jreg.grid(a=[1, 2], b=["x"]) == [{"a": 1, "b": "x"}, {"a": 2, "b": "x"}]


def test_members_are_settings_by_seeds_by_folds():
    members = jreg.population([{}, {}], seeds=[7, 3], resample=jreg.KFold(2))
    assert list(members)[:5] == [(0, 7, 0), (0, 7, 1), (0, 3, 0), (0, 3, 1), (1, 7, 0)]
    assert len(members) == 8


def test_floats_are_traced_and_the_rest_is_structure():
    settings = jreg.grid(mixed=[0, 0.5], width=[8], flag=[True], rate=[np.float32(0.25)], p=[0.1])
    assert jreg.population(settings, static=("p",)).floats(0) == {"mixed": 0.0, "rate": 0.25}


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: jreg.grid(lr=0.1), r"write lr=\[0.1\]"),
        (lambda: jreg.grid(lr=[]), "no values to try"),
        (lambda: jreg.grid(a=range(1001), b=range(1000)), "past the limit"),
        (lambda: jreg.population([]), "one or more dicts"),
        (lambda: jreg.population(seeds=0), "seeds must be"),
        (lambda: jreg.population(seeds=[1, 1]), "no repeats"),
        (lambda: jreg.population(seeds=10**9), "past the limit"),
        (lambda: jreg.population([{"seed": 1}]), "'seed' cannot name"),
        (lambda: jreg.population([{"f": len}]), "give it a name"),
        (lambda: jreg.population([{"lr": np.nan}]), "'lr' is NaN"),
        (lambda: jreg.population(static=("p",)), "in no setting"),
        (lambda: jreg.population(resample=jreg.Bootstrap), "resample must be"),
        (lambda: jreg.KFold(1), "at least 2"),
    ],
)
def test_bad_populations_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()


@given(st.integers(2, 5), st.booleans(), st.booleans(), st.integers(0, 100))
def test_folds_partition_the_rows(k, stratify, grouped, seed):
    y, groups = np.arange(120) % 2, np.arange(120) // 6 if grouped else None
    folds = jreg.KFold(k, stratify=stratify, groups=groups)
    splits = resampling.Splits(folds, {(seed, fold) for fold in range(k)}, y, np.ones(120))
    held = [resampling.unpack(splits.held_out[seed, fold]) for fold in range(k)]
    assert sorted(np.concatenate(held)) == list(range(120))
    for fold, rows in enumerate(held):
        training = splits.training(seed, fold)
        assert sorted([*rows, *training]) == list(range(120))
        assert not grouped or not set(groups[rows]) & set(groups[training])
        assert not stratify or y[rows].mean() == 0.5


@pytest.mark.parametrize("seed", range(5))
def test_as_many_stratified_folds_as_groups_hold_out_one_group_each(seed):
    counts = [(2, 0), (2, 3), (0, 8), (2, 2)]
    groups = np.repeat(np.arange(4), np.sum(counts, axis=1))
    y = np.concatenate([np.repeat([0, 1], pair) for pair in counts])
    sample = jreg.KFold(4, stratify=True, groups=groups).sampler(np.arange(len(y)), y)
    held_out = [set(np.delete(groups, sample(seed, fold))) for fold in range(4)]
    assert sorted(map(tuple, held_out)) == [(0,), (1,), (2,), (3,)]
