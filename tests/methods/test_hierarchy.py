import itertools

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from jreg import losses
from jreg.losses import NodeLogits, Tree
from tests.toys import assert_close

RNG = np.random.default_rng(0)
TREES = {
    "two": Tree.balanced(2),
    "balanced": Tree.balanced(11),
    "huffman": Tree.huffman([50, 0, 3, 20, 1, 1, 9]),
    "nested": Tree.nested([[3, [0]], [1, 4, 5], 2]),
}


def depths(tree):
    def depth(branch):
        return 0 if branch < 0 else 1 + depth(tree.node_branch[branch // 2])

    return np.array([depth(branch) for branch in tree.class_branch])


def test_a_probability_is_the_product_of_its_turns():
    loss, z = losses.hierarchical(Tree.nested([[2, 0], 1])), np.array([[0.3, -1.2]])
    (root, inner), (not_root, not_inner) = special.expit(z[0]), special.expit(-z[0])
    assert_close(loss.link(z), np.array([[not_root * inner, root, not_root * not_inner]]))


@pytest.mark.parametrize("tree", TREES.values(), ids=TREES)
def test_paths_alone_give_what_the_whole_distribution_gives(tree):
    shapes = (6, 4), (tree.nodes, 4), (tree.nodes,)
    lazy = NodeLogits(*(RNG.standard_normal(shape, np.float32) for shape in shapes))
    loss, labels = losses.hierarchical(tree), RNG.integers(tree.classes, size=6)

    def whole(lazy):
        logits = lazy.features @ lazy.vectors.T + lazy.bias
        return -loss.log_probabilities(logits)[np.arange(6), labels].sum()

    @jax.jit
    def compute(lazy):
        quick = jax.value_and_grad(lambda lazy: loss(lazy, labels).sum())(lazy)
        return quick, jax.value_and_grad(whole)(lazy), loss.link(lazy), loss.top_k(lazy, 2)

    quick, slow, probabilities, (best, classes) = compute(lazy)
    assert_close(jax.tree.leaves(quick), jax.tree.leaves(slow))
    assert_close(probabilities.sum(1), np.ones(6))
    assert classes.tolist() == np.argsort(-probabilities)[:, :2].tolist()
    assert_close(best, np.sort(probabilities)[:, :-3:-1])


def test_rows_may_have_any_leading_axes():
    loss, z = losses.hierarchical(TREES["nested"]), RNG.standard_normal((2, 3, 5), np.float32)
    labels = np.arange(6).reshape(2, 3)

    def both(z, labels):
        return loss(z, labels), loss.inverse_link(loss.link(z))

    together, one_by_one = jax.jit(lambda: (both(z, labels), jax.vmap(jax.vmap(both))(z, labels)))()
    assert_close((together, together[1]), (one_by_one, z))


def test_the_top_class_is_exact_where_the_likelier_turn_misleads():
    loss = losses.hierarchical(Tree.nested([[0, 1], 2]))
    assert loss.top_k(np.array([[special.logit(0.4), 0]]), 1)[1] == 2


def test_no_array_has_a_value_for_every_row_and_class():
    tree, rows = Tree.balanced(5000), 64
    lazy = NodeLogits(
        np.ones((rows, 2), "f"), np.ones((tree.nodes, 2), "f"), np.ones(tree.nodes, "f")
    )
    gradient = jax.jit(jax.grad(lambda z: losses.hierarchical(tree)(z, np.arange(rows)).sum()))
    assert gradient.lower(lazy).compile().memory_analysis().temp_size_in_bytes < rows * 5000


@given(st.lists(st.integers(1, 100), min_size=2, max_size=5))
def test_a_huffman_tree_is_the_best_prefix_code(counts):
    lengths = itertools.product(range(1, len(counts)), repeat=len(counts))
    best = min(np.dot(counts, each) for each in lengths if sum(0.5**n for n in each) <= 1)
    assert np.dot(counts, depths(Tree.huffman(counts))) == best


def test_depths():
    assert [Tree.balanced(n).depth for n in (2, 3, 1024, 1025)] == [1, 2, 10, 11]
    assert Tree.huffman(np.zeros(1024)).depth == 10
    zipf = 1 / np.arange(1, 2000)
    assert (
        0 <= np.average(depths(Tree.huffman(zipf)), weights=zipf) - stats.entropy(zipf, base=2) < 1
    )


def test_a_label_out_of_range_is_an_error_or_nan_under_jit():
    loss = losses.hierarchical(Tree.balanced(3))
    with pytest.raises(ValueError, match="from 0 to 2"):
        loss(np.ones((2, 2)), np.array([3, -1]))
    assert np.isnan(jax.jit(loss)(np.ones((2, 2)), np.array([3, -1]))).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Tree.nested([[0, 1], [1, 2]]), "has 1 2 times"),
        (lambda: Tree.nested([1, 2]), "has 0 0 times"),
        (lambda: Tree.nested([0]), "at least 2"),
        (lambda: Tree.nested([0, [], 1]), "each leaf"),
        (lambda: Tree.nested(["cat", "dog"]), "each leaf"),
        (lambda: Tree.huffman([1, -1]), "none negative"),
        (lambda: Tree.huffman(0.5 ** np.arange(500)), "deeper than the limit"),
        (lambda: losses.hierarchical([0, 1]), "must come from"),
        (lambda: losses.hierarchical(TREES["two"]).link(np.ones((1, 2))), "one per node"),
        (lambda: losses.hierarchical(TREES["two"]).top_k(np.ones((1, 1)), 3), "only 2 classes"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
