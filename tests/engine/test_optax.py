"""Every optimiser of `optax` and `optax.contrib` through `fit`, against the loop of its docs."""

import inspect

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from optax import contrib

import jreg
from jreg import losses
from tests import toys
from tests.toys import X, Y, assert_close

STEPS, RATE = 7, 0.05  # an odd count ends between two of SAM's and lookahead's synchronisations
MODEL = nn.Dense(3)
INITIAL = MODEL.init(jax.random.key(0), X)


def make_sam(base=None, **options):
    adversary = optax.chain(contrib.normalize(), optax.sgd(0.5))
    return contrib.sam(base or optax.sgd(RATE), adversary, **options)


def make_partition(optimizer):
    return optax.partition(
        {"kernel": optimizer, "bias": optax.sgd(RATE)}, {n: n for n in ("kernel", "bias")}
    )


BY_RATE = {
    name: getattr(module, name)
    for module in (optax, contrib)
    for name in dir(module)
    if not name.startswith(("_", "scale_by_"))
    and name not in ("dpsgd", "schedule_free", "lbfgs")
    and inspect.isfunction(getattr(module, name))
    and "learning_rate" in inspect.signature(getattr(module, name)).parameters
}
ARGUMENTS = {"noisy_sgd": {"key": 0}, "galore": {"rank": 2}, "cocob": {"learning_rate": 1.0}}
OPTIMIZERS = {
    **{
        name: lambda name=name: BY_RATE[name](**{"learning_rate": RATE} | ARGUMENTS.get(name, {}))
        for name in BY_RATE
    },
    "lbfgs": optax.lbfgs,
    "polyak_sgd": optax.polyak_sgd,
    "mechanize": lambda: contrib.mechanize(optax.adam(1.0), s_init=0.01),
    "schedule_free": lambda: contrib.schedule_free(optax.sgd(RATE), RATE),
    "schedule_free in a partition": lambda: make_partition(contrib.schedule_free_sgd(RATE)),
    "lookahead": lambda: optax.lookahead(optax.adam(RATE), 3, 0.5),
    "lookahead in a chain": lambda: optax.chain(
        optax.clip(0.1), optax.lookahead(optax.sgd(1.0), 3, 0.5)
    ),
    "sam": make_sam,
    "sam, opaque": lambda: make_sam(opaque_mode=True),
    "sam in a chain": lambda: optax.chain(optax.clip(0.1), make_sam(opaque_mode=True)),
    "reduce_on_plateau": lambda: optax.chain(optax.sgd(9.0), contrib.reduce_on_plateau(patience=1)),
    "MultiSteps": lambda: optax.MultiSteps(optax.polyak_sgd(), 2),
    "inject_hyperparams": lambda: optax.inject_hyperparams(optax.adamw)(RATE),
    "apply_if_finite": lambda: optax.apply_if_finite(optax.adam(RATE), 3),
}
QUICK = {"adamw", "sophia", "lookahead", "sam", "sam, opaque", "schedule_free_adamw", "momo"}


def compute_loss(params):
    return optax.softmax_cross_entropy_with_integer_labels(
        MODEL.apply({"params": params}, X), Y
    ).mean()


def train_by_hand(name, optimizer):
    is_lookahead, params = name.startswith("lookahead"), INITIAL["params"]
    params = optax.LookaheadParams.init_synced(params) if is_lookahead else params

    @jax.jit
    def take_step(params, state):
        value, grad = jax.value_and_grad(compute_loss)(params.fast if is_lookahead else params)
        extras = {}
        if name.startswith(("momo", "polyak", "reduce_on", "MultiSteps")):
            extras = {"value": value}
        elif name == "lbfgs":
            extras = {"value": value, "grad": grad, "value_fn": compute_loss}
        elif name == "sophia":
            extras = {"obj_fn": compute_loss}
        elif name.startswith("sam"):
            extras = {"grad_fn": lambda params, _: jax.grad(compute_loss)(params)}
        updates, state = optimizer.update(grad, state, params, **extras)
        return optax.apply_updates(params, updates), state

    state = optimizer.init(params)
    for _ in range(STEPS - (name == "sam")):  # whose odd steps only perturb the weights
        params, state = take_step(params, state)
    if name == "schedule_free in a partition":
        own = state.inner_states["kernel"].inner_state
        return params | {
            "kernel": contrib.schedule_free_eval_params(
                own._replace(z=own.z["kernel"]), params["kernel"]
            )
        }
    if name.startswith("schedule_free"):
        return contrib.schedule_free_eval_params(state, params)
    return params.slow if is_lookahead else params


def fit(optimizer, **options):
    options = {"epochs": STEPS, "batch_size": None, "init": INITIAL} | options
    return toys.fit_one(options=options, model=MODEL, optimizer=optimizer)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in OPTIMIZERS]
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_fit_equals_a_plain_loop(name):
    with jax.default_matmul_precision("highest"):
        expected = train_by_hand(name, OPTIMIZERS[name]())
        actual = fit(OPTIMIZERS[name]()).variables(0)["params"]
    assert_close(actual, expected, 2e-4)
    assert not np.array_equal(expected["kernel"], INITIAL["params"]["kernel"])


def test_the_list_covers_both_modules():
    assert {"adam", "sgd", "lion", "muon", "sophia", "prodigy"} <= BY_RATE.keys()
    assert len(BY_RATE) >= 40


def test_validation_uses_the_evaluation_parameters_with_their_own_statistics():
    run = toys.fit_one(
        options={"valid": toys.VALID, "epochs": 5},
        model=toys.Normalized(),
        optimizer=contrib.schedule_free_adamw(0.05),
    )
    variables = run.variables(0)
    logits = toys.Normalized().apply(variables, toys.VALID[0], train=False)
    loss = losses.cross_entropy(logits, toys.VALID[1]).mean()
    assert run.members.valid_loss[0] == pytest.approx(float(loss), 1e-3)
    assert_close(variables["batch_stats"]["BatchNorm_0"]["mean"], jnp.asarray(X.mean(0)), 0.15)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (contrib.dpsgd(RATE, 1.0, 1.0, 0), "needs a gradient per example"),
        (optax.flatten(contrib.schedule_free_sgd(RATE)), "cannot be read from its state"),
        (
            optax.chain(make_sam(), contrib.reduce_on_plateau()),
            "cannot be called with the keywords",
        ),
    ],
    ids=["dpsgd", "flatten", "sam and value"],
)
def test_an_optimizer_that_cannot_work_is_refused_with_the_reason(optimizer, message):
    with pytest.raises(ValueError, match=message):
        fit(optimizer)


def test_a_swept_sam_radius_changes_the_result():
    def recipe(h):
        adversary = optax.chain(contrib.normalize(), optax.sgd(h["rho"]))
        optimizer = contrib.sam(optax.sgd(0.1), adversary, opaque_mode=True)
        return jreg.Recipe(model=MODEL, loss=losses.cross_entropy, optimizer=optimizer)

    assert toys.fit(jreg.population(jreg.grid(rho=[0.0, 1.0])), recipe).members.train_loss.is_unique
