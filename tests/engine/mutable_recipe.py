"""A recipe whose every part reads `STATE`. As a script, it prints the result of one change."""

import json
import sys
import types

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jreg
from tests import toys

STATE = types.SimpleNamespace()
WIDTH = 300  # so that the captured arrays are over 1 KiB


def reset_state():
    vars(STATE).update(
        activation=nn.relu,
        model_array=np.ones(WIDTH, np.float32),
        model_scalar_array=np.array(1, np.float32),
        scanned_array=np.ones(WIDTH, np.float32),
        init_scale=1.0,
        dropout=0.1,
        gradient_scale=1.0,
        class_weights=np.ones(3, np.float32),
        learning_rate_key="lr",
        decay_steps=20,
        anchor=np.zeros((4, WIDTH), np.float32),
        noise=0.1,
        average=0.5,
        higher_is_better=True,
        link=1.0,
    )


def scale_gradient(x):
    scale = STATE.gradient_scale
    identity = jax.custom_vjp(lambda x: x)
    identity.defvjp(lambda x: (x, None), lambda _, gradient: (scale * gradient,))
    return identity(x)


class Model(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        initializer = nn.initializers.normal(STATE.init_scale)
        x = STATE.activation(scale_gradient(nn.Dense(WIDTH, kernel_init=initializer)(x)))
        x = x * STATE.model_array * STATE.model_scalar_array / 10
        x = jax.lax.scan(lambda x, _: (x * STATE.scanned_array, None), x, length=2)[0]
        return nn.Dense(3)(nn.Dropout(STATE.dropout, deterministic=not train)(x))


def recipe(h):
    def loss(outputs, y):
        return jreg.losses.cross_entropy(outputs, y) * jnp.asarray(STATE.class_weights)[y]

    def penalty(context):
        return 0.01 * jnp.square(context.params["Dense_0"]["kernel"] - STATE.anchor).sum()

    def transform(key, apply, batch):
        return batch._replace(x=batch.x + STATE.noise * jax.random.normal(key, batch.x.shape))

    schedule = optax.cosine_decay_schedule(h[STATE.learning_rate_key], STATE.decay_steps)
    return jreg.Recipe(
        model=Model(),
        loss=loss,
        optimizer=optax.sgd(schedule),
        penalties=[penalty],
        transforms=[transform],
        average=STATE.average,
        metrics={"score": jreg.metrics.Metric(loss, STATE.higher_is_better)},
        link=lambda outputs: nn.softmax(STATE.link * outputs),
    )


def change_in_place(name):
    def change(rng):
        getattr(STATE, name)[...] += rng.uniform(0.2, 1, getattr(STATE, name).shape)

    return change


def multiply(name):
    return lambda rng: setattr(STATE, name, getattr(STATE, name) * rng.uniform(1.5, 1.9))


def assign(name, value):
    return lambda rng: setattr(STATE, name, value)


ARRAYS = "model_array", "model_scalar_array", "scanned_array", "class_weights", "anchor"
NUMBERS = "init_scale", "dropout", "gradient_scale", "noise", "average", "link"
VALUES = {
    "activation": nn.tanh,
    "learning_rate_key": "other",
    "decay_steps": 8,
    "higher_is_better": False,
}
CHANGES = {
    **{name: change_in_place(name) for name in ARRAYS},
    **{name: multiply(name) for name in NUMBERS},
    **{name: assign(name, value) for name, value in VALUES.items()},
}


def fit(**options):
    members = jreg.population([{"lr": 0.1, "other": 0.02}])
    return toys.fit(members, recipe, valid=toys.VALID, monitor="score", report=False, **options)


def compute_result(**options):
    run = fit(**options)
    return [*run.history.valid_loss, *run.ensemble().predict(toys.X[:5]).ravel().tolist()]


reset_state()
if __name__ == "__main__":
    CHANGES[sys.argv[1]](np.random.default_rng(int(sys.argv[2])))
    print(json.dumps(compute_result()))
