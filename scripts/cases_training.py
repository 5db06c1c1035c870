"""The cases of `benchmark_all.py` that train. Each gives its contenders, small or `large`."""

import functools
import itertools
from typing import Any

import benchmark_attacks
import benchmark_cnn
import benchmark_lbfgs
import benchmark_search
import jax
import jax.numpy as jnp
import mlp_peers
import numpy as np
import search_peers
import torch
from attack_models import in_torch
from sklearn.ensemble import AdaBoostClassifier
from sklearn.neural_network import MLPClassifier
from timing import Contenders

import jreg
from jreg import losses, models, optim, parallel, search, tangent


def recipe_of(hidden: tuple[int, ...], outputs: int, **methods: Any) -> Any:
    model = models.MLP(hidden=hidden, outputs=outputs)
    return lambda h: jreg.Recipe(
        model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-3), **methods
    )


def labelled(rows: int, features: int, classes: int) -> tuple[np.ndarray, np.ndarray]:
    return mlp_peers.data(mlp_peers.Task((features, classes), 1, rows, 1))


def mlps(large: bool) -> Contenders:
    task = mlp_peers.Task((9, 20, 4), members=5, batch_size=24, steps=30, epochs=10)
    if large:
        task = mlp_peers.Task((130, 192, 96, 12), members=12, batch_size=96, steps=150, epochs=2)
    return {
        "jreg": mlp_peers.with_jreg(task),
        "plain JAX": mlp_peers.with_plain_jax(task),
        "PyTorch": mlp_peers.with_batched_torch(task),
        "scikit-learn": mlp_peers.with_scikit_learn(task),
    }


def cnns(large: bool) -> Contenders:
    shape = ((24, 24, 3), (24, 48)) if large else ((12, 12, 1), (8, 16))
    task = benchmark_cnn.Task(*shape, members=2)
    x, y = benchmark_cnn.sample(task)
    model = models.CNN(channels=task.channels, outputs=benchmark_cnn.CLASSES)
    return {
        "jreg": benchmark_cnn.with_jreg(model, task.members, x, y),
        "PyTorch": benchmark_cnn.with_torch(task, x, y),
    }


def lbfgs(large: bool) -> Contenders:
    rows, features, hidden, steps = (4000, 30, (80,), 15) if large else (120, 6, (10,), 40)
    return benchmark_lbfgs.contenders(*labelled(rows, features, 5), hidden, steps, {}, loops=False)


def _search_task(large: bool) -> search_peers.Task:
    rows, features, hidden = (4000, 40, (96, 48)) if large else (300, 12, (24,))
    x, y = labelled(rows + rows // 4, features, 6)
    return search_peers.Task("", (x[:rows], y[:rows]), (x[rows:], y[rows:]), hidden, 50, 5)


def random_search(large: bool) -> Contenders:
    task, options = _search_task(large), {"strategy": "random", "resample": jreg.KFold(3)}
    return {
        "jreg": lambda: benchmark_search.with_jreg(task, False, trials=16, **options),
        "scikit-learn": lambda: search_peers.randomized_search(task, 16, 3, parallel.cores()),
    }


def bayesian_search(large: bool) -> Contenders:
    """Neither prunes, so both do the same training."""
    task, how = _search_task(large), search.Bayesian(prune=False)
    options = {"trials": 16, "strategy": how, "valid": task.valid}
    return {
        "jreg": lambda: benchmark_search.with_jreg(task, True, **options),
        "Optuna, PyTorch": lambda: search_peers.optuna_and_torch(task, 16, 0, prune=False),
    }


def boosting(large: bool) -> Contenders:
    rows, features, hidden = (30_000, 60, (128,)) if large else (1000, 12, (32,))
    (x, y), stage = labelled(rows, features, 3), MLPClassifier(hidden, batch_size=128, max_iter=5)
    return {
        "jreg": lambda: jreg.boost(recipe_of(hidden, 3), {}, x, y, stages=4, epochs=5),
        "scikit-learn": lambda: AdaBoostClassifier(stage, n_estimators=4).fit(x, y),
    }


def adversarial_training(large: bool) -> Contenders:
    model, shape = models.MLP(hidden=(200, 100) if large else (32,), outputs=10), (20, 20, 1)
    rows = benchmark_attacks.sample(model, shape, 6000 if large else 1000)
    return benchmark_attacks.trainers(model, *rows, "pgd", members=2)


def tangent_propagation(large: bool) -> Contenders:
    """Three given tangents for each row, and two members."""
    rows, features, hidden = (8000, 200, (160,)) if large else (1000, 20, (32,))
    x, y = labelled(rows, features, 5)
    tangents = np.random.default_rng(0).standard_normal((rows, 3, features), np.float32)
    recipe = recipe_of(hidden, 5, penalties=[tangent.propagation(0.1, "tangents")])
    variables = recipe({}).model.init(jax.random.key(0), x[:1])
    members, extras = jreg.population(seeds=2), {"tangents": tangents}

    def with_torch() -> None:
        inputs, labels, directions = map(torch.from_numpy, (x, y, tangents))
        for _ in members:
            model = in_torch(variables)[1:]
            optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
            for batch in itertools.chain(*(torch.randperm(rows).split(128) for _ in range(2))):
                slope = functools.partial(torch.func.jvp, model, (inputs[batch],))
                logits, slopes = torch.vmap(slope, 1, (None, 0))((directions[batch],))
                loss = torch.nn.functional.cross_entropy(logits, labels[batch])
                optimizer.zero_grad()
                (loss + 0.1 * slopes.square().sum() / len(batch)).backward()
                optimizer.step()

    return {
        "jreg": lambda: jreg.fit(recipe, members, x, y, epochs=2, extras=extras),
        "PyTorch": with_torch,
    }


def prediction(large: bool, jitted: bool = False) -> Contenders:
    x, y = labelled(50_000 if large else 20, 30, 8)
    recipe = recipe_of((96, 48), 8)
    run = jreg.fit(recipe, jreg.population(seeds=24), x[:256], y[:256], epochs=1)
    ensemble, model = run.ensemble(), recipe({}).model
    stacked = jax.tree.map(lambda *each: jnp.stack(each), *map(run.variables, range(len(run))))
    layers = [jax.tree.map(np.array, layer) for layer in stacked["params"].values()]
    layers = [(torch.tensor(one["bias"][:, None]), torch.tensor(one["kernel"])) for one in layers]
    plain = jax.jit(lambda v, x: jax.nn.softmax(jax.vmap(model.apply, (0, None))(v, x)).mean(0))

    def with_torch(block: torch.Tensor) -> torch.Tensor:
        block = block.expand(len(run), -1, -1)
        for bias, kernel in layers[:-1]:
            block = torch.baddbmm(bias, block, kernel).relu_()
        return torch.baddbmm(layers[-1][0], block, layers[-1][1]).softmax(2).mean(0)

    return {
        "jreg": functools.partial(jax.jit(ensemble) if jitted else ensemble.predict, x),
        "plain JAX": lambda: [plain(stacked, x[at : at + 1000]) for at in range(0, len(x), 1000)],
        "PyTorch": lambda: [with_torch(block) for block in torch.from_numpy(x).split(1000)],
    }


CASES = {
    "MLPs, `fit`": mlps,
    "CNNs, `fit`": cnns,
    "L-BFGS, `fit`": lbfgs,
    "adversarial training, `fit`": adversarial_training,
    "tangent propagation, `fit`": tangent_propagation,
    "random search, `tune`": random_search,
    "Bayesian search, `tune`": bayesian_search,
    "`boost`": boosting,
    "`Ensemble.predict`": prediction,
    "`jax.jit(ensemble)`": functools.partial(prediction, jitted=True),
}
