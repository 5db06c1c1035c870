"""What `fit` minimises, against hand-written loops and closed forms."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from sklearn.linear_model import Ridge

import jreg
from jreg import losses, models, optim, penalties
from tests import toys
from tests.toys import X, Y, assert_close, fit_one

LINEAR, LINE = models.MLP(hidden=(), outputs=3), models.MLP(hidden=(), outputs=1)
START = LINEAR.init(jax.random.key(0), X)
ZERO = jax.tree.map(jnp.zeros_like, LINE.init(jax.random.key(0), X))


def by_hand(optimizer, steps):
    """Each full-batch step's parameters, with Optax alone."""

    def objective(params):
        logits = X @ params["Dense_0"]["kernel"] + params["Dense_0"]["bias"]
        loss = optax.softmax_cross_entropy_with_integer_labels(logits, Y).mean()
        return loss + 0.05 * jnp.sum(params["Dense_0"]["kernel"] ** 2)

    @jax.jit
    def step(params, state):
        value, grad = jax.value_and_grad(objective)(params)
        updates, state = optax.with_extra_args_support(optimizer).update(
            grad, state, params, value=value, grad=grad, value_fn=objective
        )
        return optax.apply_updates(params, updates), state

    params, state = START["params"], optimizer.init(START["params"])
    for _ in range(steps):
        params, state = step(params, state)
        yield params


def full_batch(optimizer, **parts):
    options = {"epochs": 4, "batch_size": None, "init": START}
    return fit_one(options=options, optimizer=optimizer, penalties=[penalties.l2(0.1)], **parts)


@pytest.mark.parametrize(
    "optimizer",
    [optax.adamw(0.05), optax.lbfgs(), optax.noisy_sgd(0.1, key=jax.random.key(0))],
    ids=["adamw", "line search", "keyed state"],
)
def test_any_optax_optimizer_gives_what_a_hand_written_loop_gives(optimizer):
    *_, expected = by_hand(optimizer, 4)
    assert_close(full_batch(optimizer).variables(0)["params"], expected, 1e-4)


def test_the_average_is_a_running_mean_corrected_for_its_start():
    shares = 0.5 ** np.arange(4)[::-1]
    expected = jax.tree.map(
        lambda *path: np.average(path, 0, shares), *by_hand(optax.sgd(0.5), len(shares))
    )
    assert_close(full_batch(optax.sgd(0.5), average=0.5).variables(0)["params"], expected)


def test_weighted_rows_and_l2_reach_the_ridge_solution():
    weight = np.random.default_rng(0).uniform(0, 2, len(X))
    options = {"epochs": 500, "batch_size": None, "sample_weight": weight}
    parts = {"model": LINE, "loss": losses.squared, "penalties": [penalties.l2(0.6)]}
    layer = fit_one(options=options, **parts).variables(0)["params"]["Dense_0"]
    ridge = Ridge(alpha=0.3 * weight.sum()).fit(X, Y, weight)
    assert_close((layer["kernel"][:, 0], layer["bias"][0]), (ridge.coef_, ridge.intercept_), 1e-4)


@pytest.mark.parametrize(("rows", "batch_size"), [(10, None), (100, 32)])
def test_a_penalty_ignores_the_row_count_the_batch_size_and_the_bias(rows, batch_size):
    ones = jax.tree.map(jnp.ones_like, ZERO)
    options = {"epochs": 60, "batch_size": batch_size, "init": ones}
    parts = {"model": LINE, "loss": losses.squared, "penalties": [penalties.l2(0.2)]}
    run = fit_one(np.zeros((rows, 4)), np.full(rows, 50.0), options, **parts)
    layer, steps = run.variables(0)["params"]["Dense_0"], 60 * -(-rows // (batch_size or rows))
    assert_close(layer["kernel"], np.full((4, 1), 0.98**steps))
    assert layer["bias"] == pytest.approx(50, abs=1e-3)


@pytest.mark.parametrize("batch_size", [2, 4, None])
def test_row_losses_average_alike_at_any_batch_size(batch_size):
    x, y = np.zeros((5, 4)), np.array([1.0, 1, 1, 1, 6])
    options = {"epochs": 1, "batch_size": batch_size, "init": ZERO, "valid": (x, y)}
    parts = {"model": LINE, "loss": losses.absolute, "optimizer": optim.sgd(0.0)}
    member = fit_one(x, y, options, penalties=[lambda c: 9.0], **parts).members.iloc[0]
    assert (member.train_loss, member.valid_loss) == pytest.approx((2, 2))


def test_a_row_of_weight_zero_adds_nothing():
    x, y = np.vstack([X, np.full((3, 4), 1e30)]), np.append(Y, [0, 0, 0])
    weighted = fit_one(x, y, {"sample_weight": np.arange(103) < 100})
    plain = fit_one()
    assert_close(weighted.variables(0), plain.variables(0))
    assert_close(weighted.history.train_loss.values, plain.history.train_loss.values)


def test_a_frozen_parameter_stays_put_under_momentum_and_decay():
    moving = optax.chain(optax.add_decayed_weights(0.1), optim.momentum(0.1))
    frozen = {"Dense_0": {"kernel": True, "bias": False}}
    run = full_batch(optax.selective_transform(moving, freeze_mask=frozen))
    layer, start = run.variables(0)["params"]["Dense_0"], START["params"]["Dense_0"]
    assert (layer["kernel"] == start["kernel"]).all()
    assert (layer["bias"] != start["bias"]).all()


def test_no_gradient_flows_through_a_transform():
    def imitate(key, apply, batch):
        return batch._replace(y=apply(batch.x)[:, 0] + 1)

    options = {"epochs": 1, "batch_size": None, "init": ZERO}
    run = fit_one(X, Y * 1.0, options, model=LINE, loss=losses.squared, transforms=[imitate])
    assert run.variables(0)["params"]["Dense_0"]["bias"] == pytest.approx(0.2)


def test_a_transform_that_doubles_the_rows_does_not_double_the_loss():
    def double(key, apply, batch):
        return jax.tree.map(lambda leaf: jnp.concatenate([leaf, leaf]), batch)

    assert_close(fit_one(transforms=[double]).variables(0), fit_one().variables(0))


def spied(penalty, members=None, model=None, **options):
    """What `penalty(context)` returned at each step."""
    seen = []

    def spy(context):
        jax.debug.callback(
            lambda value: seen.append(jax.tree.map(np.array, value)), penalty(context)
        )
        return 0.0

    def recipe(h):
        network = model or models.MLP(hidden=(8,), outputs=3, dropout=0.5)
        return jreg.Recipe(
            model=network, loss=losses.cross_entropy, optimizer=optim.sgd(0.0), penalties=[spy]
        )

    toys.fit(members or jreg.population(), recipe, **options)
    return seen


def test_a_penalty_sees_the_whole_context():
    def look(c):
        kernel = c.initial_params["Dense_0"]["kernel"]
        hidden = nn.relu(c.batch.x @ kernel)
        return {
            "extras follow their rows": (c.batch.extras["first"] == c.batch.x[:, 0]).all(),
            "activations": jnp.allclose(c.activations["hidden_0"][0], hidden, atol=1e-5),
            "train repeats the mask": jnp.allclose(c.apply(c.batch.x, train=True), c.outputs),
            "apply has no dropout": ~jnp.allclose(c.apply(c.batch.x), c.outputs),
        }, (c.progress, jax.random.uniform(c.key))

    claims, steps = zip(*spied(look, epochs=2, extras={"first": X[:, 0]}), strict=True)
    assert all(all(claim.values()) for claim in claims)
    progress, draws = np.array(steps).T
    assert_close(np.sort(progress), np.arange(8) / 8)
    assert len(set(draws)) == 8


def test_each_epoch_visits_the_members_own_bag_in_a_new_order():
    x, y = toys.blobs(1000)
    members = jreg.population(resample=jreg.Bootstrap())
    steps = spied(
        lambda c: (c.progress, c.batch.extras, c.batch.weight),
        members,
        x=x,
        y=y,
        epochs=2,
        extras=np.arange(1000),
    )
    _, rows, weights = map(np.array, zip(*sorted(steps, key=lambda step: step[0]), strict=True))
    first, second = rows[weights > 0].reshape(2, 1000)
    assert sorted(first) == sorted(second)
    assert (first != second).mean() > 0.99
    never_seen = sorted(set(range(1000)) - set(rows.ravel()))  # not even as padding
    assert 330 < len(never_seen) < 405
    run = toys.fit(jreg.population([toys.SETTING], resample=jreg.Bootstrap()), x=x, y=y)
    assert np.flatnonzero(~np.isnan(run.predict_held_out()[:, 0])).tolist() == never_seen


class Masked(nn.Module):
    """Its outputs are the difference of two dropout masks."""

    @nn.compact
    def __call__(self, x, train):
        ones = jnp.ones((len(x), 40)) + 0 * nn.Dense(1)(x)
        return models.Dropout(0.5)(ones, train) - 2 * models.Dropout(0.5)(ones, train)


def test_seeds_steps_and_layers_draw_their_own_masks_and_a_rerun_the_same():
    def masks():
        members = jreg.population(seeds=4)
        seen = spied(lambda c: c.outputs, members, Masked(), batch_size=None)
        return np.array(sorted(seen, key=np.ndarray.tobytes))

    first = masks()
    assert len(np.unique(first, axis=0)) == 4 * 3
    assert_close(np.unique(first, return_counts=True)[1] / first.size, np.full(4, 0.25), 0.01)
    assert (first == masks()).all()


def test_two_evaluations_in_one_step_see_the_same_mask():
    def update(grads, state, params, *, value, value_fn, **_):
        gap = jnp.where(abs(value_fn(params) - value) < 1e-6, 0, jnp.nan)
        return jax.tree.map(lambda g: gap - 0.1 * g, grads), state

    optimizer = optax.GradientTransformationExtraArgs(lambda params: (), update)
    run = fit_one(model=models.MLP(hidden=(8,), outputs=3, dropout=0.5), optimizer=optimizer)
    assert run.members.status.tolist() == ["finished"]
