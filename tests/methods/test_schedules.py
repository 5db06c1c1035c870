import jax
import numpy as np
import optax
import pytest

from jreg import optim, schedules
from tests.toys import assert_close

STEPS = np.arange(40)


def test_schedules_follow_their_formulas():
    t = np.array([0, 9, 10, 25])
    assert_close(schedules.step(1.0, 10)(t), np.array([1, 1, 0.5, 0.25]))
    assert_close(schedules.exponential(2.0, 0.1)(t), 2 * np.exp(-0.1 * t))
    assert_close(schedules.inverse_time(2.0, 0.1)(t), 2 / (1 + 0.1 * t))
    assert_close(jax.jit(lambda every: schedules.step(1.0, every, 0.1)(25))(10.0), 0.01)


def test_warmup_and_cosine_match_optax_with_every_number_traced():
    def rates(peak, warmup, total, floor):
        return schedules.warmup(schedules.cosine(peak, total - warmup, floor), warmup)(STEPS)

    expected = optax.warmup_cosine_decay_schedule(0, 0.3, 5, 30, end_value=0.03)(STEPS)
    assert_close(jax.jit(rates)(0.3, 5.0, 30.0, 0.1), expected)


@pytest.mark.parametrize("differentiate", [jax.jacfwd, jax.jacrev])
def test_a_warmup_of_no_steps_is_no_warmup(differentiate):
    def rates(steps):
        return schedules.warmup(0.1, steps)(STEPS)

    assert_close(rates(0), np.full(40, 0.1))
    assert np.isfinite(differentiate(rates)(0.0)).all()


def test_cycles_match_optax_restarts_and_a_triangle():
    cycle = {"init_value": 0.2, "peak_value": 0.2, "warmup_steps": 0, "decay_steps": 10}
    restarts = optax.sgdr_schedule([cycle | {"end_value": 0.02}] * 4)
    assert_close(schedules.cyclic(0.2, 10, 0.1)(STEPS), restarts(STEPS))
    triangle = np.interp(STEPS % 8, [0, 4, 8], [0.05, 0.2, 0.05])
    assert_close(schedules.cyclic(0.2, 8, 0.25, "triangular")(STEPS), triangle)


@pytest.mark.parametrize(
    "make",
    [
        lambda: schedules.step(0.1, 0),
        lambda: schedules.exponential(0.1, -1.0),
        lambda: schedules.warmup(0.1, -1),
        lambda: schedules.cosine(0.1, 0),
        lambda: schedules.cosine(0.1, 10, floor=2),
        lambda: schedules.cyclic(0.1, 10, shape="square"),
    ],
)
def test_arguments_out_of_range_are_refused(make):
    with pytest.raises(ValueError, match="must be"):
        make()


@pytest.mark.parametrize("value", [1.0, -1.0, 0.0])
@pytest.mark.parametrize("warmup_steps", [0, 4])
def test_a_flat_objective_of_any_sign_is_a_plateau_after_the_warmup(value, warmup_steps):
    rate = schedules.warmup(1.0, warmup_steps)
    optimizer = optim.reduce_on_plateau(optim.sgd, rate, every=1, patience=2)
    state, scales = optimizer.init(0.0), []
    for step in range(10):
        update, state = optimizer.update(1.0, state, 0.0, value=np.float32(value))
        scales.append(-float(update / rate(step)) if step else 1)
    first = max(warmup_steps, 1)
    assert scales == pytest.approx([0.5 ** (max(step - first, 0) // 2) for step in range(10)])
