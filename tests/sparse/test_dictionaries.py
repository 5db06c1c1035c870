import itertools
import tracemalloc

import jax
import numpy as np
import pytest
import scipy.fft
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from sklearn.linear_model import orthogonal_mp

from jreg import sparse
from jreg.sparse.lagrange import lagrange_dual
from tests.sparse.samples import ATOMS, FEATURES, objective, planted, unit

KEY = jax.random.key(0)
TRUE, SIGNALS = planted(0, 1500, noise=0.1)
SMALL = SIGNALS[:64, :4]

# Each takes a key, signals, a number of atoms, a strength on their scale, and a length.
LEARNERS = {
    "ksvd": lambda key, x, n, s, length, **o: sparse.ksvd(key, x, n, min(3, n // 2), length, **o),
    "alternation": sparse.alternation,
    "online": lambda *a, **o: sparse.online(*a, batch_size=128, **o),
}
each_learner = pytest.mark.parametrize("name", LEARNERS)


def found(true, learned):
    return (abs(true @ unit(np.asarray(learned.dictionary)).T).max(1) > 0.99).sum()


def test_ksvd_recovers_planted_atoms():
    problems = [planted(seed, 1500, noise=0.1) for seed in range(5)]
    counts = [found(true, sparse.ksvd(KEY, x, ATOMS, 3, 80)) for true, x in problems]
    assert np.mean(counts) >= 45


def test_exact_ksvd_takes_each_atoms_leading_singular_vector():
    atoms = unit(SIGNALS[:ATOMS] + 0.3 * TRUE).astype(float)
    learned = sparse.ksvd(KEY, SIGNALS, ATOMS, 3, 1, exact=True, init=atoms)
    codes = orthogonal_mp(atoms.T, SIGNALS.T.astype(float), n_nonzero_coefs=3).T
    for atom, values in zip(atoms, codes.T, strict=True):
        users = values != 0
        lack = SIGNALS[users] - codes[users] @ atoms + np.outer(values[users], atom)
        atom[:] = np.linalg.svd(lack, full_matrices=False)[2][0]
        values[users] = lack @ atom
    assert_allclose(abs((atoms * learned.dictionary).sum(1)), 1, atol=1e-4)
    assert_allclose(learned.history, ((SIGNALS - codes @ atoms) ** 2).sum(1).mean(), rtol=1e-4)


@pytest.mark.parametrize("name", ["ksvd", "alternation"])
@pytest.mark.parametrize("flaw", ["unused", "duplicate"])
def test_a_useless_atom_is_replaced_by_the_worst_fitted_signal(name, flaw):
    start, signals = TRUE.copy(), planted(0, 1500)[1]
    start[:, -2:] = signals[:, -2:] = signals[9] = 0
    start[7], signals[9, -1] = np.eye(FEATURES)[-2] if flaw == "unused" else start[3], 50
    learned = LEARNERS[name](KEY, signals, ATOMS, 0.1, 1, init=start)
    assert_allclose(learned.dictionary[7], np.eye(FEATURES)[-1], atol=1e-6)


def test_the_lagrange_dual_solves_its_constrained_problem():
    rng = np.random.default_rng(0)
    codes = rng.standard_normal((30, 4)) * [0.1, 0.3, 5, 0]  # two bounds hold, and one atom is idle
    signals, old = rng.standard_normal((30, 3)), unit(rng.standard_normal((4, 3)))
    best = minimize(
        lambda d: ((signals - codes @ d.reshape(4, 3)) ** 2).sum(),
        old.ravel().astype(float),
        constraints={"type": "ineq", "fun": lambda d: 1 - (d.reshape(4, 3) ** 2).sum(1)},
        tol=1e-12,
    ).x.reshape(4, 3)
    atoms = jax.jit(lagrange_dual)(codes.T @ codes, codes.T @ signals, old)
    assert_allclose(atoms, [*best[:3], old[3]], atol=1e-3)


def test_the_lasso_learners_descend_to_the_planted_atoms():
    alternated = LEARNERS["alternation"](KEY, SIGNALS, ATOMS, 0.2, 80)
    streamed = LEARNERS["online"](KEY, SIGNALS, ATOMS, 0.2, 800)
    assert (np.diff(alternated.history) < 1e-6).all() and alternated.converged
    codes = sparse.lasso(alternated.dictionary, SIGNALS[:40], 0.2).codes
    assert objective(alternated.dictionary, SIGNALS[:40], codes, 0.2).mean() == pytest.approx(
        float(alternated.history[-1]), rel=0.2
    )
    assert float(streamed.history[-120:].mean()) == pytest.approx(
        float(alternated.history[-1]), rel=0.03
    )
    assert min(found(TRUE, alternated), found(TRUE, streamed)) >= 45


@each_learner
@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_scale_changes_nothing(name, scale):
    usual = LEARNERS[name](KEY, SIGNALS, ATOMS, 0.2, 2)
    scaled = LEARNERS[name](KEY, SIGNALS * np.float32(scale), ATOMS, 0.2 * scale, 2)
    assert_allclose(scaled.dictionary, usual.dictionary, atol=0.02)
    assert_allclose(scaled.history, np.asarray(usual.history) * scale**2, rtol=1e-3)


@each_learner
def test_zeros_give_unit_atoms_and_bad_input_is_named(name):
    learn = LEARNERS[name]
    atoms = learn(KEY, 0 * SIGNALS, ATOMS, 0.2, 2).dictionary
    assert_allclose(np.linalg.norm(atoms, axis=1), 1, rtol=1e-5)
    broken = SIGNALS.copy()
    broken[1234] = np.nan
    with pytest.raises(ValueError, match="row 1234 of the signals has NaN"):
        learn(KEY, broken, ATOMS, 0.2, 20)
    with pytest.raises(ValueError, match=r"init must be \[n_atoms, feature\], \(50, 20\)"):
        learn(KEY, SIGNALS, ATOMS, 0.2, 2, init=TRUE.T)


@each_learner
def test_restarts_and_strengths_run_together_under_vmap(name):
    keys, strengths = jax.random.split(KEY), np.float32([0.2, 0.05])

    def learn(key, strength):
        return LEARNERS[name](key, SMALL, 5, strength, 3)

    both = jax.jit(jax.vmap(learn))(keys, strengths)
    assert both.history.shape == (2, 3) and abs(both.dictionary[0] - both.dictionary[1]).max() > 0.1
    assert_allclose(both.dictionary[1], learn(keys[1], 0.05).dictionary, atol=1e-3)


def test_a_stream_may_be_cut_anywhere_and_resumed():
    def learn(chunks, **options):
        return LEARNERS["online"](KEY, chunks, ATOMS, 0.2, **options)

    def through_one_buffer():
        buffer = np.empty((50, FEATURES))
        for buffer[:] in SIGNALS.reshape(-1, 50, FEATURES):
            yield buffer

    whole = learn([SIGNALS], init=TRUE)
    assert len(whole.history) == 12 and float(whole.history[-1]) == pytest.approx(
        float(whole.history[0]), 0.3
    )
    resumed = learn([SIGNALS[512:]], init=learn([SIGNALS[:512]], init=TRUE))
    assert_allclose(resumed.dictionary, whole.dictionary, atol=1e-4)
    assert_allclose(learn(through_one_buffer(), init=TRUE).dictionary, whole.dictionary, atol=1e-6)
    with pytest.raises(ValueError, match=r"after 1500 rows there is one of shape \(64, 4\)"):
        learn([SIGNALS, SMALL])
    with pytest.raises(ValueError, match="the stream of signals is empty"):
        learn(iter([]))


def test_a_stream_is_not_held_in_memory():
    def learn(steps):
        endless = (SIGNALS.copy() for _ in itertools.count())
        return LEARNERS["online"](KEY, endless, ATOMS, 0.2, steps)

    learn(2)
    tracemalloc.start()
    assert len(learn(400).history) == 400
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 400 * SIGNALS[:128].nbytes / 3


def test_the_dct_is_scipys_when_complete_and_has_any_number_of_unit_atoms():
    basis = scipy.fft.dct(np.eye(4), norm="ortho", axis=0)
    assert_allclose(sparse.dct((4, 4), 16), np.kron(basis, basis), atol=1e-6)
    for shape, count in [(8, 20), ((8, 8), 256), ((5, 3), 37), ((4, 4), 3), ((1, 6), 24)]:
        atoms = np.asarray(sparse.dct(shape, count))
        assert atoms.shape == (count, np.prod(shape))
        assert_allclose(np.linalg.norm(atoms, axis=1), 1, rtol=1e-5)
        assert_allclose(atoms[1:].sum(1), 0, atol=1e-5)
