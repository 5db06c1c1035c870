"""Scoring members and their ensembles on rows, with what intervals over those rows need."""

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

from jreg import blocks, parallel
from jreg.ensembles import combining
from jreg.statistics import row_samples
from jreg.statistics.intervals import RowDesign
from jreg.statistics.row_samples import MAX_BLOCKS, REPLICATE_COUNT, RowSamples
from jreg.training import block_sums, prediction, resampling, tracing
from jreg.training.block_sums import Slab
from jreg.training.network import Network
from jreg.training.prediction import Trained
from jreg.training.recipe import Batch

_MAX_SUMS, _MIN_BLOCKS = 1 << 23, 16  # a large population has fewer blocks
_BOOTSTRAP_ELEMENTS = 1 << 21  # of the outputs of the replicates that are computed at once

type MemberSamples = Mapping[str, np.ndarray]
"""One member's part of a `RowSamples`, under the names of `RowSamples.to_stored`."""


class Scored(NamedTuple):
    """A row of scores for each member or ensemble that was scored, and samples for all."""

    table: pd.DataFrame
    samples: RowSamples


def encode_groups(name: str, groups: Any, row_count: int) -> np.ndarray | None:
    """A label per row as a number per row, checked."""
    if groups is None:
        return None
    if np.shape(groups) != (row_count,):
        raise ValueError(
            f"{name} must have one label per row, {row_count}, not shape {np.shape(groups)}"
        )
    if (codes := pd.factorize(np.asarray(groups))[0]).min() < 0:
        raise ValueError(f"{name} has a missing label in row {codes.argmin()}")
    return codes.astype(np.int32)


class Scorer:
    """Scores on one set of rows, whose `groups` stay whole in each block."""

    def __init__(self, rows: Batch, groups: np.ndarray | None) -> None:
        self._rows = rows
        self._blocks, unit_count = row_samples.assign_blocks(rows.weight, groups)
        self._block_count = min(unit_count, MAX_BLOCKS)
        freedom = row_samples.count_degrees_of_freedom(rows.y, rows.weight, self._blocks)
        self._design = RowDesign(int(np.count_nonzero(rows.weight)), unit_count, freedom)

    def score(
        self,
        trained: Sequence[Trained],
        teams: Mapping[int, Sequence[int]],
        held_out: Sequence[Any] | None = None,
        *,
        ensemble_count: int = 0,
        bootstrap: bool = True,
        known: Mapping[int, MemberSamples] | None = None,
    ) -> tuple[Scored, Scored]:
        """The members in `teams`, and if there is an `ensemble_count`, each team's ensemble.

        Teams are numbered below that count. With `held_out`, each member has a bit per row for
        those that it is scored on. `known` has the samples of members that lack weights.
        """
        networks = dict.fromkeys(member.network for member in trained)
        block_count = self._block_count
        while block_count > _MIN_BLOCKS and block_count * len(trained) > _MAX_SUMS:
            block_count = 1 << (block_count - 1).bit_length() - 1
        singles = _Accumulator(len(trained), block_count, networks, linked=False)
        ensembles = _Accumulator(ensemble_count, block_count, networks, linked=True)
        for network in dict.fromkeys(trained[team[0]].network for team in teams.values()):
            network.check_inputs("x", self._rows.x)
        self._add_sums(trained, teams, held_out, singles, ensembles)
        for number, team in teams.items():
            if trained[team[0]].network.dataset_scores:
                self._add_dataset_scores(
                    trained, team, held_out, number, singles, ensembles, bootstrap
                )
        for member, samples in (known or {}).items():
            singles.insert(member, samples)
        members = [member for team in teams.values() for member in team]
        inflation = 1.0 if held_out is None else row_samples.HELD_OUT_INFLATION
        design = self._design._replace(inflation=inflation)
        return singles.finish(members, design), ensembles.finish(
            list(teams)[:ensemble_count], design
        )

    def _add_sums(
        self,
        trained: Sequence[Trained],
        teams: Mapping[int, Sequence[int]],
        held_out: Sequence[Any] | None,
        singles: _Accumulator,
        ensembles: _Accumulator,
    ) -> None:
        if not teams:
            return
        networks = dict.fromkeys(
            trained[member].network for team in teams.values() for member in team
        )
        size, row_count = min(map(block_sums.get_slab_size, networks)), len(self._rows.y)
        # Equal slabs for each core, or else a single team would leave some idle.
        slab_count = math.ceil(row_count / size)
        if row_count > size // 2:
            slab_count = min(math.ceil(slab_count / parallel.cores()) * parallel.cores(), row_count)
        edges = np.linspace(0, row_count, slab_count + 1).astype(int).tolist()
        like = tracing.shapes(self._make_slab(0, 1, size))
        programs = {n: block_sums.get_member_program(n, like, MAX_BLOCKS) for n in networks}
        has_ensemble = {n: bool(len(ensembles.weights) and n.linked_scores) for n in networks}
        combiners = {
            n: block_sums.get_ensemble_program(n, like, MAX_BLOCKS)
            for n in networks
            if has_ensemble[n]
        }
        list(parallel.spread(tracing.Program.compile, [*programs.values(), *combiners.values()]))

        def score_team(task: Any) -> Any:
            start, stop, slab, everything, number, team = task
            first, results = trained[team[0]], []
            like = block_sums.get_total(first.network, slab)
            total = blocks.zeros(like.shape, like.dtype)
            for member in team:
                rows, count, weights = everything
                if held_out is not None:
                    rows, count, weights = self._select(start, stop, size, held_out[member])
                if count:
                    network, floats, variables = trained[member]
                    sums, total = programs[network](floats, variables, slab, rows, count, total)
                    results.append((singles, member, network, weights, np.asarray(sums)))
            if combine := combiners.get(first.network):
                sums = combine(first.floats, slab, everything[1], total, np.float32(len(team)))
                results.append((ensembles, number, first.network, everything[2], np.asarray(sums)))
            return results

        def iterate_tasks() -> Iterator[Any]:
            for start, stop in itertools.pairwise(edges):
                slab, (rows, *rest) = (
                    self._make_slab(start, stop, size),
                    self._select(start, stop, size, None),
                )
                slab, rows = jax.device_put((slab, rows))
                for number, team in teams.items():
                    parts = (
                        [team]
                        if len(ensembles.weights)
                        else itertools.batched(team, 64, strict=False)
                    )
                    yield from ((start, stop, slab, (rows, *rest), number, part) for part in parts)

        for accumulator, *result in itertools.chain.from_iterable(
            parallel.spread(score_team, iterate_tasks())
        ):
            accumulator.add(*result)

    def _make_slab(self, start: int, stop: int, size: int) -> Slab:
        x, y, weight, _ = self._rows
        arrays = (np.asarray(array[start:stop]) for array in (x, y, weight, self._blocks))
        return Slab._make((*(blocks.padded(array, size) for array in arrays), np.int32(start)))

    def _select(self, start: int, stop: int, size: int, bits: Any) -> tuple[Any, ...]:
        """A slab's rows, or those with `bits`: their indices in it, count and block weights."""
        indices = np.arange(stop - start)
        if bits is not None:
            own = np.unpackbits(bits[start // 8 : -(-stop // 8)])[start % 8 :][: stop - start]
            indices = np.flatnonzero(own)
        weights = np.bincount(
            self._blocks[start + indices], self._rows.weight[start + indices], MAX_BLOCKS
        )
        rows = np.empty(size, np.int32)  # the rest are never read
        rows[: len(indices)] = indices
        return rows, np.int32(len(indices)), weights

    def _add_dataset_scores(
        self,
        trained: Sequence[Trained],
        team: Sequence[int],
        held_out: Sequence[Any] | None,
        number: int,
        singles: _Accumulator,
        ensembles: _Accumulator,
        bootstrap: bool,
    ) -> None:
        members, counts = [trained[member] for member in team], np.ones((1, MAX_BLOCKS), np.float32)
        if bootstrap:
            draws = row_samples.draw_block_counts(self._block_count)
            counts = np.vstack(
                [counts, np.pad(draws, ((0, 0), (0, MAX_BLOCKS - self._block_count)))]
            )

        def get_rows(index: int) -> Any:
            bits = None if held_out is None else held_out[team[index]]
            return np.flatnonzero(self._rows.weight) if bits is None else resampling.unpack(bits)

        def compute(member: Trained, outputs: np.ndarray, rows: np.ndarray, linked: bool) -> Any:
            arrays = outputs, self._rows.y[rows], self._rows.weight[rows], self._blocks[rows]
            is_padded = held_out is not None and not member.network.needs_exact_validation_rows
            size = 1 << (len(rows) - 1).bit_length() if is_padded else len(rows)  # few programs
            return _bootstrap(member, linked, size, counts.astype(np.float32), *arrays)

        def score_members() -> Iterator[np.ndarray]:
            each = prediction.outputs(members, self._rows.x, linked=False, rows=get_rows)

            def score_member(pair: Any) -> Any:
                index, outputs = pair
                return index, outputs, compute(members[index], outputs, get_rows(index), False)

            for index, outputs, values in parallel.spread(score_member, enumerate(each)):
                singles.add_dataset_scores(team[index], values)
                yield members[index].link(outputs) if len(ensembles.weights) else np.zeros(())

        mean = combining.mean(score_members())
        if len(ensembles.weights):
            mean = mean.astype(members[0].network.predictions.dtype)
            ensembles.add_dataset_scores(number, compute(members[0], mean, get_rows(0), True))


class _Accumulator:
    """The sums and replicates of so many members or ensembles. They are NaN until added to."""

    def __init__(
        self, count: int, block_count: int, networks: Iterable[Network], linked: bool
    ) -> None:
        self._names = {n: n.linked_scores if linked else n.scores for n in networks}
        self._bounds = {name: ends for n in self._names for name, ends in n.bounds.items()}
        self.weights = np.zeros((count, block_count), np.float32)
        self._sums: dict[str, np.ndarray] = {}
        self._replicates: dict[str, np.ndarray] = {}
        self._values: dict[str, np.ndarray] = {}

    def add(self, index: int, network: Network, weights: np.ndarray, sums: np.ndarray) -> None:
        merged = row_samples.merge_blocks(np.column_stack([weights, sums]), self.weights.shape[1])
        is_first = not self.weights[index].any()
        self.weights[index] += merged[:, 0]
        for name, column in zip(self._names[network], merged.T[1:], strict=True):
            if name not in network.dataset_scores:
                own = self._get(self._sums, name, self.weights.shape[1])
                own[index] = column if is_first else own[index] + column

    def add_dataset_scores(self, index: int, values: Mapping[str, np.ndarray]) -> None:
        for name, own in values.items():
            self._get(self._values, name, 1)[index] = own[0]
            if len(own) > 1:
                self._get(self._replicates, name, REPLICATE_COUNT)[index] = own[1:]

    def insert(self, index: int, samples: MemberSamples) -> None:
        for path, array in samples.items():
            kind, _, name = path.partition("/")
            if kind != "replicates":
                array = row_samples.merge_blocks(array[:, None], self.weights.shape[1])[:, 0]
            arrays = self._sums if kind == "sums" else self._replicates
            (self.weights if kind == "weights" else self._get(arrays, name, len(array)))[index] = (
                array
            )

    def finish(self, scored: Sequence[int], design: RowDesign) -> Scored:
        total = self.weights[scored].sum(1, dtype=float)
        with np.errstate(invalid="ignore"):
            means = {
                name: sums[scored].sum(1, dtype=float) / total for name, sums in self._sums.items()
            }
        means |= {name: values[scored, 0].astype(float) for name, values in self._values.items()}
        names = dict.fromkeys(name for own in self._names.values() for name in own if name in means)
        table = pd.DataFrame({name: means[name] for name in names}, scored)
        return Scored(
            table, RowSamples(self.weights, self._sums, self._replicates, design, self._bounds)
        )

    def _get(self, arrays: dict[str, np.ndarray], name: str, width: int) -> np.ndarray:
        if name not in arrays:
            arrays[name] = np.full((len(self.weights), width), np.nan, np.float32)
        return arrays[name]


def _bootstrap(
    member: Trained, linked: bool, size: int, counts: np.ndarray, *arrays: np.ndarray
) -> dict[str, np.ndarray]:
    """Each dataset metric for each row of block `counts`, on rows that are padded to `size`."""
    row_count = len(arrays[0])
    outputs, y, weights, blocks = (a[np.minimum(np.arange(size), row_count - 1)] for a in arrays)
    weights[row_count:] = 0
    arguments, values = (dict(member.floats), outputs, y, weights, blocks, counts), {}
    for name, metric in member.network.trace_dataset_scores(size, y.dtype, linked).items():
        lower = functools.partial(
            tracing.lower, functools.partial(_resample, metric), *arguments, crowded=True
        )
        values[name] = np.asarray(
            tracing.remember((_resample, metric, counts.shape), lower)(*arguments)
        )
    return values


def _resample(
    metric: tracing.Frozen,
    floats: Any,
    outputs: Any,
    y: Any,
    weights: Any,
    blocks: Any,
    counts: Any,
) -> jax.Array:
    def compute(block_counts: jax.Array) -> jax.Array:
        repeats = block_counts[blocks]
        if metric.used_arguments[-1]:
            return metric(floats, outputs, y, weights * repeats)
        # A metric that ignores weights gets the rows themselves, thinned evenly to their number.
        ends = jnp.cumsum(repeats)
        rows = jnp.searchsorted(ends, (jnp.arange(len(y)) + 0.5) * (ends[-1] / len(y)))
        return metric(floats, outputs[rows], y[rows], weights)

    return jax.lax.map(compute, counts, batch_size=max(_BOOTSTRAP_ELEMENTS // outputs.size, 1))
