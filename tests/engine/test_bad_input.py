import re

import numpy as np
import pytest
from scipy import sparse

import jreg
from jreg import losses, models
from tests import toys
from tests.toys import X, Y


def spoiled(array, value):
    array = np.array(array, float)
    array[7] = value
    return array


FAULTS = [
    ({"x": spoiled(X, np.nan)}, "x has NaN in row 7"),
    ({"x": spoiled(X, -np.inf)}, "x has an infinite value in row 7"),
    ({"x": spoiled(X, 1e300)}, "too large for float32"),
    ({"x": X.astype(str)}, "x must hold real numbers"),
    ({"x": [[1, 2], [3]]}, "x must be a rectangular array"),
    ({"x": sparse.csr_array(X)}, "x is a sparse matrix"),
    ({"x": X[:0], "y": Y[:0]}, "x is empty"),
    ({"y": spoiled(Y, np.nan)}, "y has NaN in row 7"),
    ({"y": Y[:-1]}, "y has length 99, but the inputs have 100 rows"),
    ({"y": Y + 1}, "y: labels must be whole numbers from 0 to 2 for 3 outputs, but include 3"),
    ({"y": spoiled(Y, 0.5)}, "but include 0.5"),
    ({"y": np.eye(3)[Y, :2]}, "need one label per row"),
    ({"valid": (X, Y - 1)}, "valid: labels must be"),
    ({"valid": (spoiled(X, np.nan), Y)}, "valid x has NaN"),
    ({"valid": (X[:, :3], Y)}, "valid x has rows of shape (3,), but training had (4,)"),
    ({"valid": X}, "valid must be a pair"),
    ({"patience": 3}, "patience needs rows to validate on"),
    ({"monitor": "accuracy"}, "monitor needs rows to validate on"),
    ({"monitor": "auc", "valid": toys.VALID}, "monitor must be one of loss, accuracy"),
    ({"monitor": None}, 'monitor must be "loss" or the name of a metric, not None'),
    ({"min_epochs": -1}, "min_epochs must be a whole number"),
    ({"valid": (X, Y, -np.ones(100))}, "valid weights needs one number per row"),
    ({"epochs": 0}, "epochs must be a whole number"),
    ({"batch_size": 2.5}, "batch_size must be a whole number"),
    ({"sample_weight": -np.ones(100)}, "none negative"),
    ({"sample_weight": np.ones(5)}, "sample_weight has length 5"),
    ({"extras": {"a": np.ones(5)}}, "extras has length 5"),
    ({"init": {"params": {}}}, "which init lacks"),
    ({"members": [toys.SETTING]}, "members must come from jreg.population"),
    ({"members": jreg.population(toys.settings(dropout=[0.1, 1.0]))}, "dropout must be"),
    ({"members": jreg.population(toys.settings(l2=[0.1, -0.1]))}, "strength of l2 must be"),
    ({"members": jreg.population([toys.SETTING], resample=jreg.KFold(101))}, "101 folds need"),
    ({"recipe": lambda h: None}, "must return a jreg.Recipe"),
]


@pytest.mark.parametrize(("arguments", "message"), FAULTS, ids=[fault[1] for fault in FAULTS])
def test_one_line_names_the_cause_before_anything_compiles(arguments, message, compilations):
    with pytest.raises(ValueError, match=re.escape(message)) as error:
        toys.fit(**{"members": jreg.population([toys.SETTING])} | arguments)
    assert "\n" not in str(error.value)
    assert not compilations


def test_a_missing_hyperparameter_is_named():
    with pytest.raises(KeyError, match=r"reads h\[.*dropout.*only .*lr"):
        toys.fit(jreg.population([{"lr": 0.1}]))


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"loss": lambda o, y: losses.cross_entropy(o, y).mean()}, "one value per row"),
        ({"penalties": [lambda context: context.outputs]}, "penalty 0 must give a scalar"),
        ({"model": models.MLP}, "an instance of a Linen module"),
        ({"optimizer": "adam"}, "an Optax transformation"),
    ],
)
def test_a_method_that_breaks_its_contract_is_named(parts, message):
    with pytest.raises(ValueError, match=message):
        toys.fit_one(**parts)
