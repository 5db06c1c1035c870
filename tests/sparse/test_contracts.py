"""What every solver promises."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jreg import sparse
from tests.sparse.samples import ATOMS, FEATURES, ROWS, D, X, embedded

# Each takes a dictionary, signals, and a small amount on their scale that may be traced.
SOLVERS = {
    "omp": lambda d, x, s: sparse.omp(d, x, 5),
    "omp to an error": lambda d, x, s: sparse.omp(d, x, error=s),
    "thresholding": lambda d, x, s: sparse.thresholding(d, x, 5),
    "matching pursuit": lambda d, x, s: sparse.matching_pursuit(d, x, 7),
    "weak pursuit": lambda d, x, s: sparse.weak_matching_pursuit(d, x, error=s),
    "iht": lambda d, x, s: sparse.iht(d, x, 3),
    "lasso": sparse.lasso,
    "feature-sign": sparse.feature_sign,
    "irls": sparse.irls,
    "basis pursuit": lambda d, x, s: sparse.basis_pursuit(d, x, error=s),
}
PENALISED = ("lasso", "feature-sign", "irls")
each_solver = pytest.mark.parametrize("name", SOLVERS)


@each_solver
def test_the_forms_of_a_solution_agree(name):
    solution = SOLVERS[name](D, X, 0.5)
    codes = np.zeros((ROWS, ATOMS))
    for row, (indices, values) in enumerate(zip(solution.indices, solution.values, strict=True)):
        codes[row, np.asarray(indices)[values != 0]] = np.asarray(values)[values != 0]
    assert_allclose(solution.codes, codes)
    assert_allclose(solution.residual, np.linalg.norm(X - codes @ D, axis=1), atol=1e-5)
    assert solution.converged.shape == (ROWS,) and solution.converged.all()


@each_solver
def test_atoms_of_any_length_duplicates_and_zeros(name):
    solution = SOLVERS[name](
        *embedded([[2, 0], [0, 0.5]], [4, 1]), 0.0 if name != "weak pursuit" else 1e-5
    )
    assert_allclose(solution.codes[0], np.eye(ATOMS)[:2].sum(0) * 2, atol=1e-3)
    assert not solution.codes[1:].any() and not solution.residual[1:].any()
    assert solution.converged.all()
    copies = SOLVERS[name](*embedded([[1, 0], [1, 0], [0, 1]], [3, 0]), 1e-5)
    assert_allclose([copies.codes[0].sum(), abs(copies.codes[0]).sum()], 3, rtol=1e-3)


@each_solver
@pytest.mark.parametrize(("atoms", "signals"), [(1, 1e-6), (1, 1e6), (1e-6, 1e6), (1e6, 1e6)])
def test_scale_changes_nothing(name, atoms, signals):
    amount = 0.5 * signals * (atoms if name in PENALISED else 1)
    scaled = SOLVERS[name](D * np.float32(atoms), X * np.float32(signals), amount)
    usual = SOLVERS[name](D, X, 0.5)
    assert_allclose(np.asarray(scaled.codes) * (atoms / signals), usual.codes, atol=5e-3)
    assert scaled.converged.all()


@each_solver
def test_a_code_does_not_depend_on_its_batch(name):
    alone = SOLVERS[name](D, X[7], 0.5).codes
    assert_allclose(alone, SOLVERS[name](D, X, 0.5).codes[7], atol=1e-4)
    assert SOLVERS[name](D, X[:0], 0.5).codes.shape == (0, ATOMS)


@each_solver
def test_bad_input_is_named(name):
    solve, broken = SOLVERS[name], X.copy()
    broken[3, 2] = np.nan
    with pytest.raises(ValueError, match="row 3 of the signals has NaN"):
        solve(D, broken, 0.5)
    with pytest.raises(ValueError, match="atom 3 of the dictionary has NaN"):
        solve(broken, X, 0.5)
    with pytest.raises(ValueError, match=r"\(40, 20\).*\(20, 50\): should it be transposed"):
        solve(D.T, X, 0.5)
    with pytest.raises(ValueError, match="real numbers, not of complex"):
        solve(D, X * 1j, 0.5)


@pytest.mark.parametrize("name", ["omp to an error", "iht", "lasso", "irls", "basis pursuit"])
def test_jit_and_vmap_give_the_same_and_mark_rows_that_are_not_finite(name):
    dictionary, signals = embedded(D[:8, :6], X[0, :6])
    signals[1:, :6], amounts = X[1:, :6], np.float32([0.3, 0.6])
    broken = signals[:, :6].copy()
    broken[0] = np.inf
    solve = jax.jit(jax.vmap(lambda s: SOLVERS[name](dictionary[:8, :6], broken, s)))
    both = solve(amounts)
    for codes, amount in zip(both.codes, amounts, strict=True):
        expected = SOLVERS[name](dictionary, signals, amount).codes
        assert_allclose(codes[1:], expected[1:, :8], atol=0.03 if name == "irls" else 2e-3)
    assert np.isnan(both.residual[:, 0]).all() and not both.converged[:, 0].any()


def test_bad_settings_are_named():
    for solve in (sparse.omp, sparse.iht, sparse.thresholding):
        with pytest.raises(ValueError, match="n_nonzero is 51, but there are only 50 atoms"):
            solve(D, X, 51)
    for call, message in [
        (lambda: sparse.omp(D, X), "give n_nonzero, error or both"),
        (lambda: sparse.omp(D, X, 2.5), "n_nonzero must be a whole number"),
        (lambda: sparse.omp(D, X, 2, mask=X[0] > 0), r"mask has shape \(20,\)"),
        (lambda: sparse.omp(D[0], X, 1), r"must have shape \[atom, feature\]"),
        (lambda: sparse.lasso(D, X, -1), "strength must be finite and at least 0"),
        (lambda: sparse.lasso(D, X, np.nan), "strength must be finite and at least 0"),
        (lambda: sparse.lasso(D, X, np.ones(ATOMS)), r"one number, or of shape \(40,\)"),
        (lambda: sparse.irls(D, X, p=2), "p must be from 0 to 1"),
        (lambda: sparse.omp(D, X, 5).decode(D[:FEATURES]), "these codes are for 50 atoms"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
