import numpy as np
import pytest

from jreg.training import plan, tiles


@pytest.fixture(autouse=True)
def small_steps(monkeypatch):
    """Tiles of two train an epoch at a time, so that there are many moments to stop at."""
    monkeypatch.setattr(plan, "choose", lambda *_: plan.Plan((2,), 2, 1))


@pytest.fixture
def trained(monkeypatch):
    """A list that gains a seed for each epoch that a member trains."""
    seeds, advance = [], tiles.Job.advance

    def counted(job, tile):
        found = advance(job, tile)
        seeds.extend(np.repeat(tile.brief.seed, found[1].epoch - tile.epoch).tolist())
        return found

    monkeypatch.setattr(tiles.Job, "advance", counted)
    return seeds
