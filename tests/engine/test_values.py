"""No value is narrowed, clamped or matched by position without an error."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pyarrow as pa
import pytest

import jreg
from jreg import jaxprs, losses, optim, tangent
from jreg.data.encoding import Encoding
from tests import toys
from tests.toys import X, Y, assert_close

OFFSETS = (np.arange(100) % 30)[:, None]
TOKENS = np.arange(200).reshape(100, 2) % 10


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": 2**30 + OFFSETS}, "x loses information in float32, as the recipe casts it"),
        ({"x": 2.0**30 + OFFSETS}, "1073741824 and 1073741825 become equal"),
        ({"x": 1e9 + X.astype(float)}, "column 0 spans"),
        ({"y": 2**30 + Y, "loss": losses.squared, "model": nn.Dense(1)}, "y loses information"),
        ({"x": 2000.0 + OFFSETS, "precision": "bfloat16"}, "x loses information in bfloat16"),
        ({"x": 2000 + OFFSETS, "precision": "bfloat16"}, "x loses information in bfloat16"),
        ({"x": 1e5 + OFFSETS, "model": nn.Dense(3, dtype=jnp.float16)}, "out of its range"),
        (
            {"options": {"valid": (2.0**30 + X.round().astype(float), Y)}},
            "valid x loses information",
        ),
    ],
)
def test_fit_refuses_a_cast_that_loses_information(arguments, message):
    with pytest.raises(ValueError, match=message):
        toys.fit_one(**arguments)


@pytest.mark.parametrize(
    ("x", "parts"),
    [
        (np.random.default_rng(0).integers(10**9, size=(100, 1)), {}),
        (1 + 1e-15 * X.astype(float), {}),
        (np.arange(156, 256, dtype=np.uint8)[:, None], {"precision": "bfloat16"}),
        (100 * X, {"precision": "bfloat16"}),
        (2**30 + OFFSETS, {"model": nn.Sequential([lambda x: x - 2**30, nn.Dense(3)])}),
    ],
    ids=["spread integers", "noise", "pixels", "spread floats", "shifted by the model"],
)
def test_ordinary_rounding_is_accepted(x, parts):
    run = toys.fit_one(x, optimizer=optim.sgd(0.0), **parts)
    assert np.isfinite(run.ensemble().predict(x)).all()


def test_every_way_to_predict_checks_its_inputs():
    run = toys.fit_one(OFFSETS)
    ensemble = run.ensemble()
    calls = (
        run.predict_members,
        ensemble.predict,
        ensemble,
        ensemble.logits,
        lambda x: run.summary((x, Y)),
    )
    for x in (2**30 + OFFSETS, 2.0**30 + OFFSETS, 2**40 + OFFSETS):
        for call in calls:
            with pytest.raises(ValueError, match=r"loses information|too large for int32"):
                call(x)
    with pytest.raises(ValueError, match="loses information in float16"):
        toys.fit_one(X.astype(np.float16)).ensemble().predict(1e5 * X)


def test_calling_an_ensemble_scales_in_float64_and_reads_columns_by_name():
    frame = pd.DataFrame(1e9 + X.astype(float), columns=list("abcd"))
    encoding = Encoding.learn(frame, Y, classify=True)
    ensemble = toys.fit_one(frame, options={"encoding": encoding}).ensemble()
    assert_close(np.asarray(ensemble(frame[list("dcba")])), ensemble.predict(frame), 2e-3)


class Lookup(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x):
        table = self.param("embedding", nn.initializers.normal(1.0), (10, 3))
        match self.kind:
            case "embed":
                return nn.Embed(10, 3)(x).sum(1)
            case "index":
                return table[x].sum(1)
            case "vmap":
                return jax.vmap(lambda row: table[row[0]] + table[row[1]])(x)
            case "offset":
                return table[(x + 1) - 1].sum(1)
            case "scan":
                step = lambda total, column: (total + table[column], None)  # noqa: E731
                return jax.lax.scan(step, jnp.zeros((len(x), 3)), x.T)[0]
            case "masked":
                return (table[x] * (x >= 0)[..., None]).sum(1)
            case "clip":
                return jnp.take(table, x, axis=0, mode="clip").sum(1)


def replace_token(value):
    tokens = TOKENS.copy()
    tokens[-1, 1] = value
    return tokens


@pytest.mark.parametrize("kind", ["embed", "index", "vmap", "offset", "scan"])
def test_an_index_out_of_range_is_refused_on_every_path(kind):
    ensemble = toys.fit_one(TOKENS, model=Lookup(kind)).ensemble()
    for value in (10, -1):
        for call in (ensemble.predict, ensemble, lambda x: toys.fit_one(x, model=Lookup(kind))):
            with pytest.raises(ValueError, match=f"index {value} to a table.* from 0 to 9"):
                call(replace_token(value))


def test_an_index_that_is_masked_or_clipped_on_purpose_is_accepted():
    ensemble = toys.fit_one(replace_token(-1), model=Lookup("masked")).ensemble()
    assert np.isfinite(ensemble.predict(replace_token(-1))).all()
    with pytest.raises(ValueError, match="index 10"):
        ensemble.predict(replace_token(10))
    toys.fit_one(replace_token(99), model=Lookup("clip"))


def test_labels_and_extras_that_index_a_table_are_checked():
    with pytest.raises(ValueError, match="y gives the index 3"):
        toys.fit_one(y=Y + 1, loss=optax.softmax_cross_entropy_with_integer_labels)

    def penalty(context):
        return context.params["Dense_0"]["bias"][context.batch.extras["site"]].sum()

    with pytest.raises(ValueError, match="extras site gives the index 3"):
        toys.fit_one(penalties=[penalty], options={"extras": {"site": Y + 1}})


def test_a_hyperparameter_outside_float32_is_refused():
    with pytest.raises(ValueError, match="l2 is 1e-50, outside the range of float32"):
        toys.fit(jreg.population(toys.settings(l2=[0.1, 1e-50])))


@pytest.mark.parametrize("container", [dict, pd.Series])
def test_weights_with_labels_are_matched_by_label(container):
    logits, weights = X[:, :3], container({2: 5.0, 0: 1.0, 1: 2.0})
    actual = losses.cross_entropy_with(class_weights=weights)(logits, Y)
    assert_close(actual, toys.cross_entropy(logits, Y) * np.array([1, 2, 5])[Y])
    with pytest.raises(ValueError, match="class_weights is matched by label"):
        losses.cross_entropy_with(class_weights=container({"cat": 1.0, "dog": 2.0}))
    run = toys.fit(jreg.population([toys.SETTING], seeds=3))
    assert run.ensemble(weights=weights).weights == (1, 2, 5)


def test_pandas_rows_in_another_order_are_refused():
    frame, series = pd.DataFrame(X), pd.Series(Y)
    folds = jreg.population([toys.SETTING], resample=jreg.KFold(2, groups=series[::-1]))
    changes = [
        {"y": series[::-1]},
        {"sample_weight": series[::-1] + 1},
        {"extras": {"site": series[::-1]}},
        {"valid": (frame, series[::-1])},
        {"valid": (frame, series, series[::-1])},
        {"members": folds},
    ]
    for change in changes:
        with pytest.raises(ValueError, match="has the index of x in another order"):
            toys.fit(
                **{"members": jreg.population([toys.SETTING]), "x": frame, "y": series} | change
            )


def test_an_arrow_table_is_read_by_column_name():
    table = pa.table(dict(zip("abcd", X.T, strict=True)))
    ensemble = toys.fit_one(table, pa.array(Y)).ensemble()
    assert_close(ensemble.predict(table.select(list("dcba"))), toys.fit_one().ensemble().predict(X))


def get_precisions(jaxpr):
    equations = (equation for equation, _ in jaxprs.iterate_equations(jaxpr))
    return {eqn.params["precision"] for eqn in equations if eqn.primitive.name == "dot_general"}


def step_by(optimizer):
    def objective(params):
        return jnp.square(X @ params).sum()

    return lambda p: optimizer.update(p, optimizer.init(p), p, value_fn=objective)


IMAGES = np.random.default_rng(0).random((6, 8, 8), np.float32)
FULL_PRECISION = {
    "tangent search": (lambda images: tangent.nearest(images, images), IMAGES),
    "tangent distance": (lambda images: tangent.distance(images, images[::-1]), IMAGES),
    "singular vectors": (
        lambda x: tangent.singular(jax.random.key(0), lambda x: x @ X[:4], x, 2),
        X,
    ),
    "sparse codes": (lambda x: jreg.sparse.omp(X[:8], x, 2), X),
    **{n: (step_by(getattr(optim, n)()), X[0]) for n in ("newton", "newton_cg", "bfgs", "lbfgs")},
}


@pytest.mark.parametrize("name", FULL_PRECISION)
def test_methods_that_need_full_precision_products_ask_for_them(name):
    function, argument = FULL_PRECISION[name]
    assert get_precisions(jax.make_jaxpr(function)(argument)) == {(jax.lax.Precision.HIGHEST,) * 2}


def test_a_line_search_makes_the_whole_step_use_full_precision():
    def get_step_precisions(optimizer):
        recipe = jreg.Recipe(model=nn.Dense(3), loss=losses.cross_entropy, optimizer=optimizer)
        work = jreg.fitting.work(lambda h: recipe, jreg.population(), X, Y, epochs=1)
        return get_precisions(work.trainer.session.epochs[0].update.jaxpr)

    assert get_step_precisions(optax.lbfgs()) == {(jax.lax.Precision.HIGHEST,) * 2}
    assert get_step_precisions(optax.adam(0.1)) == {None}
