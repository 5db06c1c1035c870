"""Each solver beside scikit-learn, SciPy or its definition."""

import hypothesis
import jax
import numpy as np
import pytest
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy.optimize import linprog
from sklearn.linear_model import lars_path, orthogonal_mp

from jreg import parallel, sparse
from jreg.sparse import encoding
from tests.sparse.samples import ATOMS, LENGTHS, SPARSE, D, X, embedded, objective, planted


def by_lars(dictionary, signals, strength):
    atoms, alpha = dictionary.T.astype(float), strength / dictionary.shape[1]
    paths = (lars_path(atoms, x, alpha_min=alpha, method="lasso") for x in signals.astype(float))
    return np.array([path[2][:, -1] for path in paths])


def least_l1(dictionary, signals):
    both = np.concatenate([dictionary, -dictionary]).T
    return np.array([linprog(np.ones(2 * ATOMS), A_eq=both, b_eq=x).fun for x in signals])


def test_omp_agrees_with_scikit_learn():
    by_count, by_error = sparse.omp(D * LENGTHS, X, 5), sparse.omp(D, X, error=0.5)
    expected = orthogonal_mp(D.T, X.T, n_nonzero_coefs=5).T
    assert_allclose(by_count.codes * LENGTHS.T, expected, atol=1e-4)
    assert_allclose(by_count.decode(D * LENGTHS), expected @ D, atol=1e-4)
    assert_allclose(by_error.codes, orthogonal_mp(D.T.astype(float), X.T, tol=0.25).T, atol=1e-4)


def test_omp_stops_when_nothing_is_left_and_says_if_it_misses_its_bound():
    assert (sparse.omp(*embedded([[1, 0], [1, 0], [0, 1]], [3, 0]), 5).values != 0).sum() == 1
    assert not sparse.omp(*embedded([[1, 0]], [3, 1]), error=0.5).converged[0]
    bounds = np.linalg.norm(X, axis=1) * np.logspace(-5, 0.1, len(X))
    solution = sparse.omp(D, X, error=bounds)
    assert (solution.residual <= 1.001 * bounds).all() and not solution.codes[-1].any()


def test_omp_with_a_mask_is_omp_on_the_known_features():
    known = np.random.default_rng(0).random(X.shape) < 0.7
    codes = sparse.omp(D, np.where(known, X, np.nan), 4, mask=known).codes
    for code, x, own in zip(np.asarray(codes), X, known, strict=True):
        lengths = np.linalg.norm(D[:, own], axis=1)
        expected = orthogonal_mp(D[:, own].T / lengths, x[own], n_nonzero_coefs=4) / lengths
        assert_allclose(code, expected, atol=1e-4)


def test_many_blocks_with_no_gram_matrix_give_the_same_codes(monkeypatch):
    expected = sparse.omp(D, X, error=0.5).codes
    monkeypatch.setattr(encoding, "repays_gram", lambda *_: False)
    monkeypatch.setattr(encoding, "block_size", lambda *_: 16)
    assert_allclose(sparse.omp(D, X, error=0.5).codes, expected, atol=1e-4)
    with pytest.raises(ValueError, match="row 39 of"):
        sparse.omp(D, np.concatenate([X[:-1], X[-1:] * np.inf]), error=0.5)


def test_any_real_array_gives_the_same_codes(tmp_path):
    whole = (X * 1e11).astype(np.int64)
    np.save(tmp_path / "x.npy", whole.astype(">f8"))
    expected = sparse.omp(D, X, 5).codes
    for signals in (whole, whole.tolist(), np.load(tmp_path / "x.npy", mmap_mode="r")):
        assert_allclose(np.asarray(sparse.omp(D, signals, 5).codes) / 1e11, expected, atol=1e-4)
    with pytest.raises(ValueError, match="row 0 of the signals has NaN"):
        sparse.omp(D, np.ma.masked_greater(X, 0), 5)


def test_an_accelerator_gets_the_same_results(monkeypatch):
    def results():
        solution = sparse.omp(D, X, error=0.5)
        learned = sparse.ksvd(jax.random.key(0), X, ATOMS, 5, 1, init=D)
        return solution.codes, solution.residual, learned.dictionary

    expected = results()
    monkeypatch.setattr(parallel, "on_cpu", lambda: False)
    for result, usual in zip(results(), expected, strict=True):
        assert_allclose(result, usual, atol=1e-4)


def test_float64_is_kept_if_it_is_enabled():
    dictionary = D / np.linalg.norm(D.astype(float), axis=1, keepdims=True)
    with jax.enable_x64():
        codes = sparse.lasso(dictionary[:6], X.astype(float), 0.1, tolerance=0).codes
    assert_allclose(np.asarray(codes), by_lars(dictionary[:6], X, 0.1), atol=1e-10)


def test_thresholding_fits_the_strongest_atoms():
    for code, x in zip(np.asarray(sparse.thresholding(D, X, 5).codes), X, strict=True):
        chosen = np.sort(np.argsort(-abs(D @ x))[:5])
        assert_allclose(np.flatnonzero(code), chosen)
        assert_allclose(code[chosen], np.linalg.lstsq(D[chosen].T, x)[0], atol=1e-4)


def test_matching_pursuits_follow_their_definitions():
    def pursued(x, choose, more):
        code, steps = np.zeros(ATOMS), 0
        while more(steps, left := np.linalg.norm(x - code @ D)):
            correlations = D @ (x - code @ D)
            atom = choose(abs(correlations), left)
            code[atom], steps = code[atom] + correlations[atom], steps + 1
        return code

    def weakly(sizes, left):
        return np.argmax(sizes >= min(0.5 * left, sizes.max()))

    plain = [pursued(x, lambda sizes, _: sizes.argmax(), lambda steps, _: steps < 7) for x in X]
    weak = [pursued(x, weakly, lambda _, left: left > 0.5) for x in X]
    assert_allclose(sparse.matching_pursuit(D, X, 7).codes, plain, atol=1e-4)
    assert_allclose(sparse.weak_matching_pursuit(D, X, error=0.5).codes, weak, atol=1e-4)


def test_iht_recovers_planted_codes():
    solution = sparse.iht(D, SPARSE, 3)
    assert (solution.residual < 1e-3).mean() > 0.85 and solution.values.shape[1] == 3


@pytest.mark.parametrize("solve", [sparse.lasso, sparse.feature_sign])
@pytest.mark.parametrize("strength", [0.003, 0.15, 1.5, 100])
def test_the_lasso_agrees_with_scikit_learn(solve, strength):
    solution, expected = solve(D * LENGTHS, X, strength), by_lars(D * LENGTHS, X, strength)
    ours, best = (objective(D * LENGTHS, X, c, strength) for c in (solution.codes, expected))
    assert_allclose(ours, best, rtol=1e-4)
    if strength > 0.01:  # below that, float32 cannot tell some distant codes apart
        assert_allclose(solution.codes, expected, atol=5e-4)
    assert solution.converged.all()


@pytest.mark.parametrize("solve", [sparse.lasso, sparse.feature_sign, sparse.irls])
def test_duplicate_atoms_leave_the_objective_as_it_is(solve):
    problem = embedded([[1, 0], [1, 0], [0, 1]], [3, 0])
    assert objective(*problem, solve(*problem, 1.0).codes, 1)[0] == pytest.approx(2.5, abs=1e-4)
    doubled = np.concatenate([D[:25], -D[:25]])
    best = objective(D[:25], X, by_lars(D[:25], X, 0.1), 0.1)
    assert_allclose(objective(doubled, X, solve(doubled, X, 0.1).codes, 0.1), best, rtol=1e-3)


@hypothesis.given(
    st.integers(0, 1000), st.floats(0.01, 2), st.sampled_from([0.3, 1e-2, 1e-4]), st.floats(0, 1)
)
def test_the_lasso_meets_its_duality_gap_even_with_coherent_atoms(seed, strength, share, common):
    dictionary = planted(seed, 1)[0] + np.float32(common)
    solution = sparse.lasso(dictionary, X, strength, tolerance=share)
    codes = np.asarray(solution.codes, float)
    residuals, primal = X - codes @ dictionary, objective(dictionary, X, codes, strength)
    point = residuals / np.maximum(abs(residuals @ dictionary.T).max(1) / strength, 1)[:, None]
    dual = (X * point - point**2 / 2).sum(1)
    assert solution.converged.all()
    assert (primal - dual <= share * primal + 2e-5 * (X**2).sum(1)).all()


def test_the_lasso_says_which_rows_ran_out_of_steps():
    solution = sparse.lasso(D[:6], X, np.where(np.arange(len(X)) % 2, 0.01, 100), max_steps=2)
    assert solution.converged[::2].all() and not solution.converged[1::2].any()


@pytest.mark.parametrize("signals", [X, SPARSE], ids=["dense", "sparse"])
def test_basis_pursuit_agrees_with_linear_programming(signals):
    solution, best = sparse.basis_pursuit(D * LENGTHS, signals), least_l1(D * LENGTHS, signals)
    assert_allclose(abs(solution.codes).sum(1), best, rtol=2e-5)
    assert solution.converged.all() and solution.residual.max() < 1e-4
    assert_allclose(abs(sparse.irls(D * LENGTHS, signals).codes).sum(1), best, rtol=5e-3)


@pytest.mark.parametrize("error", [1e-4, 0.02, 1.0])
def test_basis_pursuit_with_a_bound_is_the_point_of_the_lasso_path_that_meets_it(error):
    solution, best = sparse.basis_pursuit(D, X, error=error), []
    for x in X.astype(float):
        path = lars_path(D.T.astype(float), x, method="lasso")[2].T
        path = np.concatenate(np.linspace(path[:-1], path[1:], 200, axis=1))[::-1]
        best.append(np.interp(error, np.linalg.norm(x - path @ D, axis=1), abs(path).sum(1)))
    assert_allclose(abs(solution.codes).sum(1), best, rtol=2e-4)
    assert_allclose(solution.residual, error, rtol=2e-4, atol=3e-5)
    assert solution.converged.all()


def test_basis_pursuit_says_when_no_code_fits():
    for error in (0.0, 0.5):
        solution = sparse.basis_pursuit(*embedded([[1, 0]], [3, 1]), error=error)
        assert not solution.converged[0] and solution.converged[1:].all()
        assert solution.codes[0, 0] == pytest.approx(3, abs=0.01)


def test_irls_solves_the_lasso_and_is_sparser_below_p_1():
    best = objective(D * LENGTHS, X, by_lars(D * LENGTHS, X, 0.5), 0.5)
    assert_allclose(
        objective(D * LENGTHS, X, sparse.irls(D * LENGTHS, X, 0.5).codes, 0.5), best, 1e-3
    )
    # With one atom, c = 4 solves c - 4.5 + 1/√c = 0.
    assert sparse.irls(*embedded([[1]], [4.5]), 1.0, p=0.5).codes[0, 0] == pytest.approx(4, 1e-3)
    assert ((sparse.irls(D, SPARSE, p=0.5).codes != 0).sum(1) == 3).all()
