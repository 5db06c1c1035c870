import dataclasses

import pytest

from jreg.tabular import planning


@pytest.fixture
def brief(monkeypatch):
    """The usual networks, for a few epochs. They share the compiled programs of the usual plan."""
    usual = planning.plan

    def plan(schema, rows):
        own = usual(schema, rows)
        return dataclasses.replace(own, settings=2, epochs=max(8, 40 // own.steps_per_epoch))

    monkeypatch.setattr(planning, "plan", plan)
