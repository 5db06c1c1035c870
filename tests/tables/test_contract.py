import dataclasses
import math

import pytest
from sklearn.utils.estimator_checks import check_estimator

from jreg.estimators import Classifier, Regressor
from jreg.tabular import planning


@pytest.mark.filterwarnings("ignore::jreg.Notice", "ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.filterwarnings("ignore:invalid value encountered in cast")
@pytest.mark.parametrize("estimator", [Classifier(), Regressor()], ids=repr)
def test_the_estimators_pass_scikit_learns_checks(estimator, monkeypatch):
    usual = planning.plan

    def plan(schema, rows):  # one batch for all of the checks' tables, so that fewer compile
        layout = {"batch_size": 256, "steps_per_epoch": math.ceil(rows / 256)}
        size = {"settings": 1, "epochs": 40, "width": 16, "depth": 1}
        return dataclasses.replace(usual(schema, rows), **size, **layout)

    monkeypatch.setattr(planning, "plan", plan)
    results = check_estimator(estimator, on_fail=None)
    assert {r["check_name"]: r["exception"] for r in results if r["status"] == "failed"} == {}
    assert len(results) > 50
