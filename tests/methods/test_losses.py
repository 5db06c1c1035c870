import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from sklearn import metrics as sk
from sklearn.preprocessing import KBinsDiscretizer

from jreg import losses, metrics
from tests.toys import assert_close

RNG = np.random.default_rng(0)
Z, LABELS = RNG.standard_normal((40, 4), np.float32), RNG.integers(4, size=40)
ON_LABELS = [losses.cross_entropy, losses.cross_entropy_with(smoothing=0.1), losses.hinge]


@given(st.sampled_from([2, 5, 40]), st.integers(0, 1000), st.sampled_from([1, 100]))
def test_cross_entropy_and_its_gradient_match_optax(classes, seed, scale):
    rng = np.random.default_rng(seed)
    z, y = scale * rng.standard_normal((6, classes), np.float32), rng.integers(classes, size=6)
    ours, theirs = (
        (loss(z, y), jax.grad(lambda z, loss=loss: loss(z, y).sum())(z))
        for loss in (losses.cross_entropy, optax.softmax_cross_entropy_with_integer_labels)
    )
    assert_close(ours, theirs)


class TestVariants(chex.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    def test_known_values(self):
        scores = jnp.array([[3.2, 5.1, -1.7], [1.3, 4.9, 2.0], [2.2, 2.5, -3.1]])
        assert_close(self.variant(losses.hinge)(scores, jnp.arange(3)), np.array([2.9, 0, 12.9]))
        outputs, targets = jnp.array([[1.0, 2], [0, 0]]), jnp.array([[0.0, 4], [3, 0]])
        assert_close(self.variant(losses.squared)(outputs, targets), np.array([5.0, 9]))
        assert_close(self.variant(losses.absolute)(outputs, targets), np.array([3.0, 3]))


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_singular_points(differentiate):
    def entropy(z):
        return losses.cross_entropy(z[None], jnp.array([0]))[0]

    z = jnp.array([1, -jnp.inf, 1])
    assert entropy(z) == pytest.approx(0.6931, abs=1e-4)
    assert_close(differentiate(entropy)(z), np.array([-0.5, 0, 0.5]))
    slope = differentiate(lambda o: losses.absolute(o, jnp.zeros(3)).sum())(jnp.array([-2.0, 0, 3]))
    assert slope.tolist() == [-1, 0, 1]


def test_a_column_of_outputs_does_not_broadcast_against_flat_targets():
    assert losses.squared(jnp.array([[1.0], [2], [4]]), jnp.array([1, 2, 4])).tolist() == [0, 0, 0]


@pytest.mark.parametrize("loss", ON_LABELS)
@pytest.mark.parametrize("label", [3, -1])
def test_a_label_out_of_range_is_an_error_or_nan_under_jit(loss, label):
    with pytest.raises(ValueError, match=f"from 0 to 2 for 3 outputs, but include {label}"):
        loss(jnp.ones((1, 3)), np.array([label]))
    assert jnp.isnan(jax.jit(loss)(jnp.ones((1, 3)), np.array([label]))).all()


def test_the_link_of_cross_entropy_is_the_softmax():
    z = np.array([[1.0, 2, 3]], np.float32)
    assert_close(losses.cross_entropy.link(z), special.softmax(z, -1))


def test_accuracy_gives_no_credit_for_nan():
    outputs = jnp.array([[2.0, 1], [2, 1], [jnp.nan, 0]])
    np.testing.assert_array_equal(metrics.accuracy(outputs, jnp.array([0, 1, 0])), [1, 0, np.nan])


def test_a_metrics_direction_is_never_guessed():
    assert metrics.higher_is_better("top5_accuracy", max)
    assert not metrics.higher_is_better("error_rate", max)
    for name in ("margin", "neg_mse"):
        with pytest.raises(ValueError, match="say which way is better"):
            metrics.higher_is_better(name, max)


def test_smoothing_soft_targets_and_class_weights_match_their_references():
    shares, weights = RNG.dirichlet(np.ones(4), 40), np.array([1, 0, 2, 0.5])
    assert_close(losses.cross_entropy(Z, shares), optax.softmax_cross_entropy(Z, shares))
    smoothed = 0.8 * np.eye(4)[LABELS] + 0.05
    loss = losses.cross_entropy_with(smoothing=0.2)
    assert_close(loss(Z, LABELS), optax.softmax_cross_entropy(Z, smoothed))
    assert_close(loss.metrics["log_loss"](Z, LABELS), losses.cross_entropy(Z, LABELS))
    total = sk.log_loss(
        LABELS, special.softmax(Z, 1), sample_weight=weights[LABELS], normalize=False
    )
    assert_close(losses.cross_entropy_with(class_weights=weights)(Z, LABELS).sum(), total)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_an_impossible_class_with_no_share_costs_nothing(differentiate):
    def both(z):
        soft = losses.cross_entropy(z[None], np.array([[1.0, 0, 0]]))[0]
        return jnp.stack([soft, losses.logistic(z[None, 1:2], np.zeros(1))[0]])

    z = jnp.array([1, -jnp.inf, 1])
    assert_close(both(z), np.array([np.log(2), 0]))
    assert_close(differentiate(both)(z), np.array([[-0.5, 0, 0.5], [0, 0, 0]]))


def test_the_squared_hinge_squares_each_violation():
    scores = np.array([[3.2, 5.1, -1.7], [2.2, 2.5, -3.1]])
    expected = np.array([2.9**2, 6.3**2 + 6.6**2])
    assert_close(losses.squared_hinge(scores, np.array([0, 2])), expected)


def test_the_logistic_loss_and_its_metrics_match_scikit_learn():
    present, loss = RNG.random((40, 4)) < special.expit(3 * Z), losses.logistic
    each = [sk.log_loss(t, p) for t, p in zip(present.T, special.expit(Z).T, strict=True)]
    assert_close(loss(Z, present).mean(), sum(each))
    assert_close(loss.metrics["accuracy"](Z, present).mean(), 1 - sk.hamming_loss(present, Z > 0))
    assert_close(loss.metrics["exact_match"](Z, present).mean(), sk.accuracy_score(present, Z > 0))
    assert np.isfinite(loss.inverse_link(jnp.array([0.0, 1]))).all()


def test_huber_and_gaussian_match_scipy():
    targets = RNG.standard_normal((40, 4))
    assert_close(losses.huber(0.7)(Z, targets), special.huber(0.7, Z - targets).sum(1))
    density = stats.norm.logpdf(targets[:, :2], Z[:, :2], np.exp(Z[:, 2:] / 2))
    assert_close(losses.gaussian(Z, targets[:, :2]), -density.sum(1))
    assert_close(losses.gaussian_moments(Z), (Z[:, :2], np.exp(Z[:, 2:])))
    assert_close(losses.gaussian.link(Z), Z[:, :2])


@pytest.mark.parametrize("spacing", ["quantile", "uniform"])
def test_bins_match_scikit_learn_and_decode_to_their_means(spacing):
    y = 1000 + RNG.standard_normal(200).astype(np.float32)
    bins = losses.Bins.fit(y, 5, spacing)
    theirs = KBinsDiscretizer(5, encode="ordinal", strategy=spacing).fit_transform(y[:, None])
    labels = theirs[:, 0].astype(int)
    assert bins.encode(y).tolist() == labels.tolist()
    means = np.array([[y[labels == place].mean()] for place in range(5)])
    assert_close(losses.binned(bins).link(100 * np.eye(5)), means, 1e-6)
    assert bins.encode(np.array([-1e9, 1e9])).tolist() == [0, 4]


def test_equal_targets_share_a_bin_and_close_ones_stay_apart():
    assert losses.Bins.fit([0] * 97 + [1, 1, 2], 10).values == (0, pytest.approx(4 / 3))
    close = np.array([1, np.nextafter(np.float32(1), 2)], np.float32)
    assert losses.Bins.fit(close, 2).encode(close).tolist() == [0, 1]


def test_members_learn_alone_and_predict_together():
    outputs, loss = np.stack([Z, Z[::-1]], 1), losses.per_member(losses.cross_entropy, 2)
    alone = [optax.softmax_cross_entropy_with_integer_labels(z, LABELS) for z in (Z, Z[::-1])]
    assert_close(loss(outputs, LABELS), np.mean(alone, 0))
    mean = special.softmax(outputs, -1).mean(1)
    assert_close(loss.metrics["combined_loss"](outputs, LABELS).mean(), sk.log_loss(LABELS, mean))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: losses.cross_entropy_with(smoothing=1.0), "smoothing must be"),
        (lambda: losses.cross_entropy_with(class_weights=[1, -1]), "each class weight"),
        (lambda: losses.cross_entropy_with(class_weights={0: 1}), "a number per class"),
        (lambda: losses.cross_entropy_with(class_weights=[1, 1])(Z, LABELS), "2 class weights"),
        (lambda: losses.cross_entropy(Z, np.ones((40, 4))), "row 0 sums to 4"),
        (lambda: losses.logistic(Z, -np.ones((40, 4))), "from 0 to 1, but include -1"),
        (lambda: losses.huber(0.0), "delta must be"),
        (lambda: losses.gaussian(Z[:, :1], Z[:, 0]), "two outputs per target"),
        (lambda: losses.Bins.fit(np.ones(9)), "two different values"),
        (lambda: losses.Bins.fit(Z), "one target per row"),
        (lambda: losses.binned(losses.Bins.fit([1, 2]))(Z, Z[:, 0]), "2 bins need"),
        (lambda: losses.per_member(losses.hinge, 3)(Z, LABELS), "3 members"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
