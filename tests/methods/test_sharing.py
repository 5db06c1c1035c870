import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import special

from jreg import keys, models
from tests.toys import X, assert_close

RNG = np.random.default_rng(0)


def random_params(model, x):
    shapes = jax.eval_shape(model.init, keys.key(0), x)["params"]
    return jax.tree.map(lambda leaf: RNG.standard_normal(leaf.shape, np.float32), shapes)


def test_a_tied_autoencoder_decodes_with_the_transposed_kernels():
    model, images = models.Autoencoder(hidden=(3, 2)), X.reshape(100, 2, 2)
    params = random_params(model, images)
    (b0, w0), (b1, w1) = (params[f"Dense_{layer}"].values() for layer in (0, 1))
    ((c0,), (c1,)) = (params[f"Decoder_{layer}"].values() for layer in (0, 1))
    code = special.expit(special.expit(X @ w0 + b0) @ w1 + b1)
    expected = (special.expit(code @ w1.T + c1) @ w0.T + c0).reshape(100, 2, 2)
    assert_close(model.apply({"params": params}, images), expected)
    assert_close(model.apply({"params": params}, images, method="encode"), code)


def test_a_tied_kernels_gradient_is_the_sum_over_its_two_uses():
    tied, free = (models.Autoencoder(hidden=(3,), tied=each) for each in (True, False))
    params = random_params(tied, X)
    copy = {"kernel": params["Dense_0"]["kernel"].T, **params["Decoder_0"]}

    def gradient(model, params):
        return jax.jit(jax.grad(lambda p: (model.apply({"params": p}, X) ** 2).mean()))(params)

    apart = gradient(free, params | {"Decoder_0": copy})
    both = apart["Dense_0"]["kernel"] + apart["Decoder_0"]["kernel"].T
    assert_close(gradient(tied, params)["Dense_0"]["kernel"], both)


def test_a_stock_layer_can_be_tied_once_it_has_been_called():
    class Tied(nn.Module):
        early: bool

        @nn.compact
        def __call__(self, x):
            layer = nn.Dense(4)
            return models.TiedDense()(x if self.early else layer(x), layer)

    assert jax.tree.map(np.shape, random_params(Tied(False), X))["TiedDense_0"] == {"bias": (4,)}
    with pytest.raises(ValueError, match="call it before"):
        random_params(Tied(True), X)


@pytest.mark.parametrize("x", [X, RNG.standard_normal((6, 3, 4), np.float32)])
def test_each_batch_ensemble_member_has_a_rank_one_multiple_of_the_kernel(x):
    layer = models.BatchEnsemble(5, members=3)
    p = random_params(layer, x)
    outputs = layer.apply({"params": p}, x)
    for m in range(3):
        kernel = p["kernel"] * np.outer(p["input_scale"][m], p["output_scale"][m])
        assert_close(outputs[:, m], (x if x.ndim == 2 else x[:, m]) @ kernel + p["bias"][m])
