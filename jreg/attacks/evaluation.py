"""The worst case for each row over several attacks, and signs that gradients are masked."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.typing import ArrayLike

from jreg import arrays, checks
from jreg.attacks import automatic, gradient
from jreg.attacks import queries as squares
from jreg.attacks.black_box import LOOK
from jreg.attacks.running import Attacker

BLACK_BOX = ("square", "transfer")
_QUICK_STEPS, _RIVALS, _SANITY_ROWS = 10, 3, 64
_SUSPECT_SHARE, _SUSPECT_ROWS = 0.05, 3

Attempt = Callable[[Any, np.ndarray, np.ndarray], np.ndarray]  # key, rows and radii to points


class WorstCase(NamedTuple):
    """What the attacks found.

    Attributes:
        epsilons: the radii that were tried, in rising order.
        fooled_at: [row]. The least of them that fools the row: 0 if it was not right to begin
            with, and infinity if it stood.
        fooled_by: [row]. The attack that did so, "clean", or "" if it stood.
        examples: shaped as x. What fooled each row, or else the row itself.
        predictions: [row]. The numbers of the outputs that are largest on the examples.
        notes: a sentence for each sign that the figure misleads, such as masked gradients.
    """

    epsilons: np.ndarray
    fooled_at: np.ndarray
    fooled_by: np.ndarray
    examples: np.ndarray
    predictions: np.ndarray
    notes: tuple[str, ...]

    @property
    def robust(self) -> np.ndarray:
        """[row]. Whether it stood at every radius."""
        return np.isinf(self.fooled_at)

    @property
    def accuracy(self) -> float:
        """The share of the rows that are robust: an upper bound, as a better attack may exist."""
        return float(self.robust.mean())


def worst_case(
    key: Any,
    apply: Any,
    x: ArrayLike,
    y: ArrayLike,
    epsilon: ArrayLike | Sequence[float],
    *,
    bounds: Any,
    steps: int = 100,
    queries: int = 1000,
    candidates: Sequence[ArrayLike] = (),
    **options: Any,
) -> WorstCase:
    """Attack each row that still stands in turn: by PGD; by Auto-PGD; by Auto-PGD towards each of
    its three likeliest wrong classes; with any `candidates`, shaped as x; and by Square.

    `epsilon` is a radius, or several. A short PGD is tried at all of them, and the rest at the
    largest that a row has withstood. `options` are `norm`, `abstains` and `samples`. It does not
    run under `jit`. Sources: Croce and Hein 2020; Athalye, Carlini and Wagner 2018.
    """
    checks.count("steps", steps)
    checks.count("queries", queries, least=0)
    if unknown := options.keys() - {"norm", "abstains", "samples"}:
        raise ValueError(f"worst_case chooses its own attacks, and takes no {min(unknown)}")
    siege = _Siege(key, Attacker(apply, x, y, 0, bounds, **options), radii(epsilon))
    for level in range(len(siege.epsilons)):
        rows = np.flatnonzero(siege.correct & (siege.levels > level))
        siege.attempt("pgd", siege.pgd(_QUICK_STEPS), rows, np.full(len(rows), level))
    stages = list(siege.stages(steps, queries, candidates))
    pending = np.flatnonzero(siege.correct & (siege.levels > 0))
    while pending.size:
        standing = pending
        for name, attempt in stages:
            standing = siege.attempt(name, attempt, standing, siege.levels[standing] - 1)
        pending = np.setdiff1d(pending[siege.levels[pending] > 0], standing)
    return siege.result(tuple(siege.signs(steps)))


def radii(epsilon: Any) -> np.ndarray:
    """One or more radii, checked and sorted."""
    if np.ndim(epsilon) > 1 or not np.size(epsilon):
        raise ValueError(f"epsilon must be a number or a list of them, not {epsilon!r}")
    for radius in np.ravel(epsilon).tolist():
        checks.non_negative("epsilon", radius)
    return np.unique(np.asarray(epsilon, float))


class _Siege:
    """The state of each row. Its level is the index of the least radius that has fooled it."""

    def __init__(self, key: Any, attacker: Attacker, epsilons: np.ndarray) -> None:
        self.attacker, self.epsilons, self._x = attacker, epsilons, attacker.threat.x
        self._key, self._judging = jax.random.split(key)
        clean = attacker.run(LOOK, self._judging, np.arange(len(self._x)), points=self._x)
        self.correct, self.examples = clean.right, self._x.copy()
        self.levels = np.full(len(self._x), len(epsilons))
        self.names = np.where(clean.right, "", "clean").astype(object)
        self.predictions = clean.logits.argmax(1)
        self._constant = np.ptp(self.predictions) == 0 < np.ptp(attacker.y)
        ranked = np.argsort(-clean.logits[:, : -attacker.goal.abstains or None], 1, "stable")
        wrong_first = np.argsort(ranked == attacker.y[:, None], 1, "stable")
        self._rivals = np.take_along_axis(ranked, wrong_first, 1)[:, :-1].astype(np.int32)

    def stages(
        self, steps: int, queries: int, candidates: Sequence[Any]
    ) -> Iterator[tuple[str, Attempt]]:
        yield "auto-pgd", functools.partial(self._automatic, steps, None)
        yield "pgd", self.pgd(steps, self.attacker.without_surrogate())
        if (rivals := self._rivals.shape[1]) > 1:
            for rank in range(min(rivals, _RIVALS)):
                yield "targeted", functools.partial(self._automatic, steps, rank)
        for given in candidates:
            if (given := arrays.floats("a candidate", given)).shape != self.attacker.threat.shape:
                raise ValueError(f"candidates must be shaped as x, not {given.shape}")
            flat = given.reshape(self._x.shape).astype(self._x.dtype)
            flat = np.where(np.isnan(flat), self._x, flat)
            yield "transfer", functools.partial(lambda flat, key, rows, _: flat[rows], flat)
        if queries:
            yield "square", functools.partial(self._square, queries)

    def pgd(self, steps: int, attacker: Attacker | None = None, start: bool = True) -> Attempt:
        def attempt(key: Any, rows: np.ndarray, radius: np.ndarray) -> np.ndarray:
            size = radius * max(gradient.REACH / steps, 0.04)
            settings = {"size": size, "steps": steps, "restarts": 1, "random_start": start}
            run = (attacker or self.attacker).run
            return run(gradient.SEARCH, key, rows, radius=radius, **settings)

        return attempt

    def attempt(self, name: str, attack: Attempt, rows: np.ndarray, levels: Any) -> np.ndarray:
        """Record the rows that an attack fools at these levels, and return those that stand."""
        if not rows.size:
            return rows
        look = self._tried(attack, rows, self.epsilons[levels])
        fallen = rows[look.fooled]
        self.levels[fallen], self.names[fallen] = levels[look.fooled], name
        self.examples[fallen] = look.point[look.fooled]
        self.predictions[fallen] = look.logits[look.fooled].argmax(1)
        return rows[~look.fooled]

    def signs(self, steps: int) -> Iterator[str]:
        if self._constant:
            yield "The model gives every row the same answer: its robustness means nothing."
            return
        correct, blind = self.correct.sum(), np.isin(self.names, BLACK_BOX).sum()
        if blind >= max(_SUSPECT_SHARE * correct, _SUSPECT_ROWS):
            yield (
                f"Gradients look masked: black-box attacks fooled {blind} of {correct} rows at "
                "radii where those with gradients had failed."
            )
        standing = np.flatnonzero(self.correct & (self.levels == len(self.epsilons)))
        if (rows := standing[:_SANITY_ROWS]).size:
            radius = np.full(len(rows), self._whole_range())
            left = ~self._tried(self.pgd(steps, start=False), rows, radius).fooled
            share = left.mean() * len(standing) / correct
            if left.sum() >= _SUSPECT_ROWS and share >= _SUSPECT_SHARE:
                yield (
                    f"Gradients look masked: {left.sum()} of {len(rows)} robust rows stand even at "
                    f"ε = {radius[0]:.3g}, which spans the inputs' whole range."
                )

    def result(self, notes: tuple[str, ...]) -> WorstCase:
        fooled_at = np.where(self.correct, np.append(self.epsilons, np.inf)[self.levels], 0)
        examples, names = self.examples.reshape(self.attacker.threat.shape), self.names.astype(str)
        return WorstCase(self.epsilons, fooled_at, names, examples, self.predictions, notes)

    def _tried(self, attack: Attempt, rows: np.ndarray, radii: np.ndarray) -> Any:
        """A random model is judged on draws that the attack never saw."""
        self._key, key = jax.random.split(self._key)
        radius = radii.astype(self._x.dtype)[:, None]
        points = attack(key, rows, radius)
        return self.attacker.run(LOOK, self._judging, rows, radius=radius, points=points)

    def _automatic(self, steps: int, rank: int | None, key: Any, rows: Any, radius: Any) -> Any:
        aim = {"radius": radius, "rival": None if rank is None else self._rivals[rows, rank]}
        return self.attacker.run(automatic.AUTOMATIC, key, rows, **aim, steps=steps, restarts=1)

    def _square(self, queries: int, key: Any, rows: np.ndarray, radius: np.ndarray) -> Any:
        method = squares.for_rows(self.attacker.threat.shape[1:])
        return self.attacker.run(method, key, rows, radius=radius, queries=queries)

    def _whole_range(self) -> float:
        """A radius that reaches all of the bounds or, without them, well past all the rows."""
        _, _, _, (low, high), norm = self.attacker.threat
        spans = np.where(np.isfinite(high - low), high - low, 3 * np.ptp(self._x, axis=0))
        return max(float(np.linalg.norm(spans, float(norm))), self.epsilons[-1])
