import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jreg
from jreg import losses, metrics, models
from tests import toys

MODEL, X = models.MLP(hidden=(), outputs=1), np.zeros((4, 1), np.float32)
START = jax.tree.map(jnp.zeros_like, MODEL.init(jax.random.key(0), X))


def scripted(h):
    """After epoch e the model's output is h["e<e>"], and so is its absolute loss."""
    path = jnp.array([h[f"e{epoch}"] for epoch in range(5)])

    def update(grads, count, params):
        return jax.tree.map(lambda p: path[count] - p, params), count + 1

    return jreg.Recipe(
        model=MODEL,
        loss=losses.absolute,
        optimizer=optax.GradientTransformation(lambda params: jnp.int32(0), update),
        penalties=[lambda context: h["penalty"]],
        metrics={"size": metrics.Metric(losses.absolute, higher_is_better=True)},
    )


def follow(*paths, penalties=(0.0, 0.0), valid=(X, X[:, 0]), **options):
    settings = [
        {f"e{e}": float([*path, 0][min(e, len(path))]) for e in range(5)}
        | {"epochs": len(path), "penalty": penalty}
        for path, penalty in zip(paths, penalties, strict=False)
    ]
    members = jreg.population(settings)
    return jreg.fit(scripted, members, X, X[:, 0], epochs=1, valid=valid, init=START, **options)


@pytest.mark.parametrize(
    ("path", "options", "status", "epochs", "best_epoch"),
    [
        ([0.9, 0.4, 0.5, 0.6], {"patience": 5}, "finished", 4, 2),
        ([0.9, 0.4, 0.5, 0.6], {}, "finished", 4, 2),
        ([0.9, 0.4, 0.5, 0.6], {"patience": 1}, "stopped", 3, 2),
        ([0.9, 1.0, 0.5, 0.6], {"patience": 2}, "finished", 4, 3),
        ([0.5, 0.5, 0.5, 0.1], {"patience": 2}, "stopped", 3, 1),
        ([0.9, 0.89, 0.88, 0.1], {"patience": 2, "min_delta": 0.05}, "stopped", 3, 3),
        ([0.4, 0.9, 0.5, 0.1], {"patience": 1, "monitor": "size"}, "stopped", 3, 2),
        ([0.9, 0.4, 0.5, 0.6], {"valid": None}, "finished", 4, 4),
    ],
)
def test_the_best_epochs_weights_come_back(path, options, status, epochs, best_epoch):
    run = follow(path, **options)
    member = run.members.iloc[0]
    assert (member.status, len(run.history), member.best_epoch) == (status, epochs, best_epoch)
    assert run.predict_members(X)[0, 0, 0] == pytest.approx(path[best_epoch - 1])
    assert run.history.epoch.tolist() == list(range(1, epochs + 1))
    if "valid" not in options:
        assert member.valid_loss == pytest.approx(path[best_epoch - 1])


def test_a_diverged_member_keeps_its_best_weights_but_never_wins():
    run = follow([0.9, 0.1, np.inf, 0.0], [0.9, 0.8, 0.7, 0.6])
    assert run.members.status.tolist() == ["diverged", "finished"]
    assert run.predict_members(X)[:, 0, 0] == pytest.approx([0.1, 0.6])
    assert run.summary().setting.tolist() == [1, 0]
    assert run.ensemble().members == (1,)


def test_it_is_an_error_if_every_member_diverges():
    with pytest.raises(FloatingPointError, match="every member diverged"):
        follow([np.inf] * 4, [0.5, np.inf, 0.5, 0.5])


def test_selection_leaves_the_penalties_out():
    summary = follow([0.4] * 4, [0.3] * 4, penalties=(0.01, 0.25)).summary()
    assert summary.valid_loss.tolist() == pytest.approx([0.3, 0.4])


def test_progress_counts_spared_epochs_and_reaches_its_total():
    calls = []
    members = jreg.population(toys.settings(lr=[0.1, 1e38]), seeds=2)
    options = {"epochs": 50, "valid": toys.VALID, "patience": 1}
    toys.fit(members, progress=lambda *call: calls.append(call), **options)
    assert calls == sorted(calls)
    assert (calls[0], calls[-1]) == ((0, 200), (200, 200))


def test_patience_allows_an_unlimited_number_of_epochs(tmp_path):
    options = {"epochs": 2 * 10**9, "patience": 2, "valid": toys.VALID}
    run = toys.fit(jreg.population(toys.settings(lr=[0.1]), seeds=4), out=tmp_path, **options)
    assert (run.members.status == "stopped").all() and len(run.history) < 1000
