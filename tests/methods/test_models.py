import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jreg import models, parallel
from tests.toys import assert_close

KEY = jax.random.key(0)


class StockCNN(nn.Module):
    channels: tuple[int, ...]
    hidden: tuple[int, ...]

    @nn.compact
    def __call__(self, x):
        for channels in self.channels:
            x = nn.relu(nn.max_pool(nn.Conv(channels, (3, 3))(x), (2, 2), (2, 2)))
        x = x.reshape(len(x), -1)
        for width in self.hidden:
            x = nn.relu(nn.Dense(width)(x))
        return nn.Dense(3)(x)


def outputs_and_gradients(model, variables, x):
    def loss(variables, x):
        outputs = model.apply(variables, x)
        return jnp.sin(outputs).sum(), outputs

    return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, x)


@pytest.mark.parametrize("on_cpu", [True, False])
@pytest.mark.parametrize(
    ("image", "channels"), [((8, 8, 1), (8, 5)), ((9, 7, 3), (4, 9)), ((5, 6, 16), (7,))]
)
def test_the_cnn_equals_stock_flax_layers(image, channels, on_cpu, monkeypatch):
    monkeypatch.setattr(parallel, "on_cpu", lambda: on_cpu)
    x, stock = jax.random.normal(KEY, (5, *image)), StockCNN(channels, (40,))
    variables = jax.tree.map(lambda leaf: leaf + 0.01, jax.jit(stock.init)(KEY, x))
    ours = models.CNN(channels=channels, hidden=(40,), outputs=3)
    with jax.default_matmul_precision("highest"):
        expected = outputs_and_gradients(stock, variables, x)
        assert_close(outputs_and_gradients(ours, variables, x), expected, 1e-4)


def test_the_cnn_has_forward_and_second_derivatives():
    x, stock = jax.random.normal(KEY, (3, 4, 4, 8)), StockCNN((4,), ())
    variables = jax.jit(stock.init)(KEY, x)

    def gradient(model):
        def slope(variables):
            return jnp.square(
                jax.jvp(lambda x: model.apply(variables, x), (x,), (x[::-1],))[1]
            ).sum()

        return jax.jit(jax.grad(slope))(variables)

    with jax.default_matmul_precision("highest"):
        assert_close(gradient(models.CNN(channels=(4,), outputs=3)), gradient(stock), 1e-4)


def test_a_tie_in_a_pooling_window_is_counted_once():
    x, model = jnp.zeros((2, 4, 4, 1)), models.CNN(channels=(2,), outputs=3)
    variables = jax.tree.map(lambda leaf: leaf + 0.1, model.init(KEY, x))
    expected = outputs_and_gradients(StockCNN((2,), ()), variables, x)[0][0]
    assert_close(outputs_and_gradients(model, variables, x)[0][0], expected)


def test_the_mlp_is_its_formula_and_sows_its_activations():
    x, model = np.ones((2, 2, 3), np.float32), models.MLP(hidden=(40,), outputs=3, dropout=0.5)
    params = jax.tree.map(lambda leaf: leaf + 0.1, model.init(KEY, x)["params"])
    outputs, sown = model.apply({"params": params}, x, mutable="intermediates")
    first, last = params["Dense_0"], params["Dense_1"]
    hidden = np.maximum(x.reshape(2, 6) @ first["kernel"] + first["bias"], 0)
    assert_close(sown["intermediates"]["hidden_0"][0], hidden)
    assert_close(outputs, hidden @ last["kernel"] + last["bias"])


@pytest.mark.parametrize("kind", [models.MLP, models.CNN])
def test_dropout_takes_a_traced_rate_and_draws_a_mask_per_example(kind):
    x = jnp.ones((6, 8, 8))
    variables = jax.jit(kind(outputs=3).init)(KEY, x)

    @jax.jit
    def train(rate):
        return kind(outputs=3, dropout=rate).apply(variables, x, True, rngs={"dropout": KEY})

    assert len(np.unique(train(0.5), axis=0)) == 6
    assert_close(train(0.0), jax.jit(kind(outputs=3).apply)(variables, x))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: models.MLP(hidden=64, outputs=3), "hidden must be a tuple"),
        (lambda: models.MLP(hidden=(0,), outputs=3), "each width in hidden"),
        (lambda: models.MLP(outputs=3, dropout=1.0), "dropout must be"),
        (lambda: models.CNN(outputs=3).init(KEY, jnp.ones((2, 64))), "needs images"),
    ],
)
def test_bad_arguments_are_refused(make, message):
    with pytest.raises(ValueError, match=message):
        make()
