"""One member's training step: transforms, objective, gradient and update."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from jreg import averages, keys
from jreg.numerics import widened
from jreg.training import linen, optimizers
from jreg.training.recipe import Batch, Context, Recipe

PENALTY_PREFIX = "penalty/"  # of the history's columns


class Learner(NamedTuple):
    """What a step changes. Its leaves are plain arrays, so it can move to the host and back."""

    variables: linen.Variables
    optimizer: optimizers.StateLeaves
    # The parameters to evaluate, with batch statistics of their own: a running mean, or those that
    # the optimiser prescribes. None if they are the trained ones.
    average: Any

    @property
    def deployed(self) -> linen.Variables:
        """The variables that validate and predict."""
        return _like(self.variables, {**self.variables, **(self.average or {})})


class Moment(NamedTuple):
    """What is particular to a step, besides its rows."""

    words: jax.Array  # its key, as plain data
    taken: jax.Array  # the number of steps before it
    progress: jax.Array
    # The batch's rows times the mean weight of all training rows. Dividing by this, and not by the
    # batch's own total weight, keeps the gradient unbiased at any batch size.
    divisor: jax.Array
    warming_up: Any = False  # whether its epoch is one of the first `min_epochs`


def start(recipe: Recipe, variables: linen.Variables) -> Learner:
    averaged = {name: variables[name] for name in ("params", linen.STATISTICS) if name in variables}
    average = jax.tree.map(widened, averaged)
    state = optimizers.initialize_state(recipe.optimizer, variables["params"])
    is_separate = recipe.average is not None or optimizers.has_evaluation_params(state)
    return Learner(variables, optimizers.flatten_state(state), average if is_separate else None)


class Evaluation(NamedTuple):
    """A forward pass in training."""

    terms: list[jax.Array]  # of the objective: the data loss, then each penalty
    losses: jax.Array  # each row's, weighted
    collections: linen.Variables


def evaluator(
    recipe: Recipe, variables: linen.Variables, initial_params: Any, batch: Batch, moment: Moment
) -> Callable[[Any], Evaluation]:
    """A function of the parameters alone. Its masks and its transformed batch never change."""
    key = keys.wrap(moment.words)
    transform_key, penalty_key = jax.random.split(key)

    def forward(params: Any, x: jax.Array, train: bool) -> tuple[jax.Array, linen.Variables]:
        if recipe.precision == "float32":
            return linen.apply(recipe.model, {**variables, "params": params}, key, x, train)
        params, x = _converted((params, x), jnp.float32, jnp.bfloat16)
        found = linen.apply(recipe.model, {**variables, "params": params}, key, x, train)
        return _converted(found, jnp.bfloat16, jnp.float32)

    def apply(params: Any, x: jax.Array, train: bool = False) -> jax.Array:
        return jnp.asarray(forward(params, x, train)[0])

    weight = batch.weight
    for index, transform in enumerate(recipe.transforms):
        own_key = jax.random.fold_in(transform_key, index)
        batch = transform(own_key, functools.partial(apply, variables["params"]), batch)
    if recipe.transforms:  # they may add rows or shift weight, but the batch's total stays
        total = batch.weight.sum()
        weight = batch.weight * (weight.sum() / jnp.where(total > 0, total, 1))

    def evaluate(params: Any) -> Evaluation:
        outputs, collections = forward(params, batch.x, train=True)
        losses = weight * recipe.loss(outputs, batch.y)
        context = Context(
            params=params,
            initial_params=initial_params,
            batch=batch,
            outputs=jnp.asarray(outputs),
            activations=collections.get("intermediates", {}),
            apply=functools.partial(apply, params),
            loss=recipe.loss,
            key=penalty_key,
            progress=moment.progress,
        )
        terms = [losses.sum() / moment.divisor]
        for index, penalty in enumerate(recipe.penalties):
            term = penalty(context._replace(key=jax.random.fold_in(penalty_key, index)))
            if jnp.shape(term):
                raise ValueError(f"penalty {index} must give a scalar, not shape {jnp.shape(term)}")
            terms.append(term)
        return Evaluation(terms, losses, collections)

    return evaluate


def step(
    recipe: Recipe, learner: Learner, initial_params: Any, batch: Batch, moment: Moment
) -> tuple[Learner, jax.Array, dict[str, jax.Array]]:
    """The learner after one update, each row's weighted data loss before it, and the readings.

    The readings are each penalty's value and the probes.
    """
    params = learner.variables["params"]
    template = optimizers.infer_state_shapes(recipe.optimizer, params)
    state = optimizers.unflatten_state(template, learner.optimizer)
    evaluate = evaluator(recipe, learner.variables, initial_params, batch, moment)

    def objective(params: Any) -> tuple[jax.Array, Evaluation]:
        evaluation = evaluate(params)
        return sum(evaluation.terms[1:], evaluation.terms[0]), evaluation

    with optimizers.select_precision(state):
        (value, evaluation), grad = jax.value_and_grad(objective, has_aux=True)(params)
        updates, state = optimizers.compute_updates(
            recipe.optimizer,
            state,
            params,
            lambda params: objective(params)[0],
            value,
            grad,
            moment.warming_up,
        )
    collections = evaluation.collections | {"params": optax.apply_updates(params, updates)}
    variables = {name: collections[name] for name in learner.variables}
    if (average := learner.average) is not None:
        mean = optimizers.get_evaluation_params(state, variables["params"])
        if (rule := recipe.average) is not None:
            share = (rule if callable(rule) else averages.exponential(rule))(moment.taken)
            mean = optax.incremental_update(mean, average["params"], share)
        average = {**average, "params": mean}
    learner = _like(learner, Learner(variables, optimizers.flatten_state(state), average))
    readings = _readings(recipe, evaluation.terms[1:], params, variables["params"])
    return learner, evaluation.losses, readings


def restate(
    recipe: Recipe, learner: Learner, batch: Batch, moment: Moment, share: jax.Array
) -> Learner:
    """Pool a batch's statistics under the averaged parameters into theirs, as this share of all."""
    new = linen.batch_statistics(recipe.model, learner.deployed, keys.wrap(moment.words), batch.x)
    pooled = linen.pooled(learner.average[linen.STATISTICS], new, share)
    return _like(learner, learner._replace(average={**learner.average, linen.STATISTICS: pooled}))


def _readings(
    recipe: Recipe, penalties: list[jax.Array], before: Any, after: Any
) -> dict[str, jax.Array]:
    named = zip(recipe.penalty_names, penalties, strict=True)
    readings = {f"{PENALTY_PREFIX}{name}": jnp.asarray(term, jnp.float32) for name, term in named}
    for name, value in (item for probe in recipe.probes for item in probe(before, after).items()):
        taken = name in (*readings, "member", "epoch") or name.startswith(("train_", "valid_"))
        if taken or jnp.shape(value):
            raise ValueError(f"a probe must give scalars under names of their own, unlike {name!r}")
        readings[name] = jnp.asarray(value, jnp.float32)
    return readings


def _converted(tree: Any, old: Any, new: Any) -> Any:
    return jax.tree.map(lambda leaf: leaf.astype(new) if leaf.dtype == old else leaf, tree)


def _like(template: Any, tree: Any) -> Any:
    return jax.tree.map(lambda old, new: jnp.asarray(new, old.dtype), template, tree)
