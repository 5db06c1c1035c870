from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import ndimage
from sklearn.base import clone
from sklearn.datasets import load_digits
from sklearn.neighbors import KNeighborsClassifier

import jreg
from jreg import manifold, models, penalties, plots, tangent
from jreg.estimators import TangentNeighbors
from tests.toys import assert_close

RNG, KEY = np.random.default_rng(0), jax.random.key(0)
DIGITS = load_digits()
IMAGES, LABELS = DIGITS.images.astype(np.float32), DIGITS.target


def least_squares(a, b, sides):
    """The tangent distance from SciPy's smoothing and NumPy's slopes, in float64."""

    def with_tangents(image):
        image = ndimage.gaussian_filter(image.astype(float), 0.5, mode="nearest")
        q, p = (slope[1:-1, 1:-1] for slope in np.gradient(np.pad(image, 1, "edge")))
        y, x = np.indices(image.shape)  # any centre spans the same
        each = p, q, x * q - y * p, x * p + y * q, x * p - y * q, y * p + x * q, p**2 + q**2
        return image.ravel(), np.reshape(each, (7, -1))

    (first, own), (second, other) = with_tangents(a), with_tangents(b)
    span = np.concatenate([own, other])[: 7 * sides].T
    gap = first - second
    return np.linalg.norm(gap - span @ np.linalg.lstsq(span, gap, 1e-9)[0])


def test_image_tangents_are_the_derivatives_of_the_warp():
    y, x = np.indices((31, 25))
    image = np.exp(-((x - 10) ** 2 / 30 + (y - 17) ** 2 / 50)).astype(np.float32)[None]
    steps = np.diag([0.5, 0.5, 0.02, 0.02, 0.02, 0.02])
    many = np.repeat(image, 6, 0)
    change = (tangent.warp(many, steps) - tangent.warp(many, -steps)) / (2 * steps.sum(1))[
        :, None, None
    ]
    assert_close(tangent.vectors(image, 0)[0, :6, 1:-1, 1:-1], change[:, 1:-1, 1:-1], 0.02)


def test_a_warp_is_scipys_and_treats_channels_alike():
    colour = RNG.random((1, 9, 9, 2), np.float32)
    turned = ndimage.rotate(colour, 30, (1, 2), reshape=False, order=1, mode="nearest")
    assert_close(tangent.warp(colour, [0, 0, np.pi / 6, 0, 0, 0]), turned)
    assert_close(tangent.vectors(colour)[..., 1], tangent.vectors(colour[..., 1]))


def test_random_affine_changes_each_image_in_its_own_way_and_none_at_amount_0():
    batch = jreg.Batch(np.repeat(IMAGES[:1], 4, 0), None, None, None)
    same, moved = jax.vmap(lambda a: tangent.random_affine(a)(KEY, None, batch).x)(jnp.arange(2.0))
    assert_close(same, batch.x)
    assert len(np.unique(moved, axis=0)) == 4


def test_any_transformation_has_tangents():
    x = RNG.random((3, 5), np.float32)
    found = tangent.of(lambda x, theta: x ** theta[0] + theta[1], x, at=[1.0, 0.0])
    assert_close(found, np.stack([x * np.log(x), np.ones_like(x)], 1))


@pytest.mark.parametrize("sides", [0, 1, 2])
def test_distances_are_least_squares_even_for_blank_images_and_dependent_tangents(sides):
    stripes, dot = np.indices((8, 8))[0] % 3, np.eye(64)[27].reshape(8, 8)
    train = np.float32([*IMAGES[:12], 0 * dot, 5 + 0 * dot, stripes, dot])
    test = np.float32([*IMAGES[20:24], 0 * dot, 3 + 0 * dot, 2 * stripes.T, IMAGES[3]])
    expected = np.array([[least_squares(a, b, sides) for b in train] for a in test])
    found = tangent.Index(train).search(test, len(train), sides=sides)
    np.testing.assert_allclose(found.distances, np.sort(expected), atol=0.03)
    np.testing.assert_allclose(
        np.take_along_axis(expected, found.indices, 1), found.distances, atol=0.03
    )
    assert_close(tangent.distance(test, train[8:], sides), expected[:, 8:].diagonal(), 1e-3)


def test_given_tangents_slide_any_rows():
    along = np.float32([[[1, 0, 0], [2, 0, 0], [0, 0, 0]]])
    assert tangent.distance([[5, 3, 4]], [[0, 0, 0]], tangents=along).item() == pytest.approx(5)


def test_neighbours_do_not_depend_on_units_polarity_or_tracing():
    train, test = IMAGES[:16], IMAGES[100:108]
    plain = tangent.nearest(train, test, 16)[:, :3]
    for change in (lambda x: (15 * x).astype(np.uint8), lambda x: 1e4 - x, lambda x: 1e12 * x):
        np.testing.assert_array_equal(
            tangent.nearest(change(train), change(test), 16)[:, :3], plain
        )
    np.testing.assert_array_equal(jax.jit(tangent.nearest)(train, test), plain[:, :1])
    assert tangent.nearest(train, test[:0]).shape == (0, 1)


def test_the_classifier_beats_euclid_on_shifted_digits():
    shifted = ndimage.shift(IMAGES[1000:], (0, 0.4, 0.6), order=1, mode="nearest").reshape(-1, 64)
    train, names = IMAGES[:1000].reshape(-1, 64), np.array(list("abcdefghij"))[LABELS]
    ours = clone(TangentNeighbors(2)).fit(train, names[:1000])
    euclid = KNeighborsClassifier(1).fit(train, names[:1000]).score(shifted, names[1000:])
    assert 1 - ours.score(shifted, names[1000:]) < 0.6 * (1 - euclid)
    nearest = names[ours.kneighbors(shifted)[1][:, 0]]
    np.testing.assert_array_equal(ours.predict(shifted), nearest)  # which breaks every tie of two


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: tangent.nearest(IMAGES[:3], IMAGES[:1], 4), "only 3 training"),
        (lambda: tangent.nearest(IMAGES[:3], IMAGES[:1, :4]), "test images are"),
        (lambda: tangent.nearest(DIGITS.data, DIGITS.data), r"\[row, height, width\]"),
        (lambda: tangent.nearest(IMAGES[:3] * np.nan, IMAGES), "row 0 of the training"),
        (lambda: tangent.distance(IMAGES, IMAGES, 3), "sides must"),
        (lambda: TangentNeighbors().fit(DIGITS.data[:, :60], LABELS), "set image_shape"),
        (lambda: tangent.propagation(1, IMAGES), "name of an array"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_propagation_is_the_weighted_mean_square_of_the_jacobian_along_the_tangents():
    weights, x = RNG.standard_normal((64, 3), np.float32), IMAGES[:4] / 16
    along, weight = RNG.standard_normal((4, 2, 8, 8), np.float32), np.float32([1, 2, 0, 1])

    def apply(x):
        return jnp.tanh(x.reshape(len(x), -1) @ weights / 8)

    batch = jreg.Batch(x, None, weight, {"own": along})
    context = SimpleNamespace(batch=batch, apply=apply, key=KEY)
    jacobians = jax.vmap(jax.jacobian(lambda row: apply(row[None])[0]))(x)

    def expected(along):
        squares = (np.einsum("rohw,rthw->rot", jacobians, along) ** 2).sum((1, 2))
        return 0.5 * np.average(squares, weights=weight)

    def value(*arguments, **options):
        return jax.jit(lambda: tangent.propagation(0.5, *arguments, **options)(context))()

    unit = tangent.vectors(x) / np.linalg.norm(tangent.vectors(x), axis=(2, 3), keepdims=True)
    assert value() == pytest.approx(expected(unit), 1e-4)
    assert value("own") == pytest.approx(expected(along), 1e-4)
    assert value("own", draws=2000) == pytest.approx(expected(along), 0.05)
    with pytest.raises(ValueError, match="pass extras"):
        value("other")


def test_the_contraction_is_the_jacobians_squared_norm():
    model, x = models.ContractiveAutoencoder(hidden=5), IMAGES[:3] / 16
    variables = {"params": jax.jit(model.init)(KEY, x)["params"]}
    sown = model.apply(variables, x, mutable="intermediates")[1]["intermediates"]
    jacobian = jax.jacobian(lambda x: model.apply(variables, x, method="encode"))(x)
    assert_close(penalties.contractive(2.0)(sown), 2 * (jacobian**2).sum() / 3)


def test_the_manifolds_tangents_are_singular_vectors_and_propagating_them_helps():
    atlas, x = manifold.learn(IMAGES, (48,), contraction=0.3, epochs=60, lr=2e-2), IMAGES[:50]
    jacobians = jax.vmap(jax.jacobian(lambda row: atlas.encode(row[None])[0]))(x)
    values, vectors = np.linalg.svd(np.reshape(jacobians, (50, 48, 64)))[1:]
    found = np.reshape(atlas.tangents(x, 4), (50, 4, 64))
    assert_close(found @ found.mT, np.broadcast_to(np.eye(4), (50, 4, 4)), 1e-4)
    gains = np.linalg.norm(np.reshape(jacobians, (50, 48, 64)) @ found.mT, axis=1)
    np.testing.assert_allclose(gains, values[:, :4], 0.02)
    assert np.median(abs((found[:, 0] * vectors[:, 0]).sum(1))) > 0.99
    assert len(plots.tangents(x[:2], found[:2].reshape(2, 4, 8, 8)).get_xticks()) == 5

    run = manifold.classify(atlas, x, LABELS[:50], strength=[0, 0.3], count=4, lr=1e-2, epochs=300)

    def sensitivity(member):
        slopes = jax.jvp(run.ensemble([member]).logits, (x,), (found[:, 0].reshape(x.shape),))[1]
        return float((slopes**2).mean())

    assert sensitivity(1) < sensitivity(0) / 4
    assert (run.ensemble([1]).predict(IMAGES[50:]).argmax(1) == LABELS[50:]).mean() > 0.7
