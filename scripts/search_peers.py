"""The searches that jreg's is timed against, and the tasks that all of them are given."""

import itertools
import time
import warnings
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

# Every search draws from these ranges. The first two are on a log scale.
LR, L2, DROPOUT = (1e-4, 1e-1), (1e-7, 1e-2), (0.0, 0.5)


class Task(NamedTuple):
    name: str
    train: tuple[np.ndarray, np.ndarray]
    valid: tuple[np.ndarray, np.ndarray]
    hidden: tuple[int, ...]
    batch_size: int
    epochs: int

    @property
    def widths(self) -> tuple[int, ...]:
        return self.train[0].shape[1], *self.hidden, int(self.train[1].max()) + 1


class Outcome(NamedTuple):
    loss: float  # the lowest validation loss of any trial, at any epoch
    seconds: float


def rows(name: str, letter: Path, mnist: str) -> tuple[np.ndarray, np.ndarray]:
    """A set's rows, scaled and in a fixed random order."""
    import pandas as pd

    from jreg.data import sources

    if name == "letter":
        table = pd.read_csv(letter)
        x, y = table.iloc[:, 1:].to_numpy(float), pd.factorize(table.iloc[:, 0], sort=True)[0]
        x = (x - x.mean(0)) / x.std(0)
    else:
        x, y = sources.read(mnist if name == "mnist" else name).train
        x = x.reshape(len(x), -1) / x.max()
    order = np.random.default_rng(0).permutation(len(x))
    return x[order].astype(np.float32), y[order].astype(np.int64)


def randomized_search(task: Task, trials: int, folds: int, cores: int) -> Outcome:
    """Every fold of every trial trains for all the epochs, and is scored once, at the end."""
    from scipy.stats import loguniform
    from sklearn.model_selection import RandomizedSearchCV
    from sklearn.neural_network import MLPClassifier

    model = MLPClassifier(
        task.hidden, batch_size=task.batch_size, max_iter=task.epochs, n_iter_no_change=task.epochs
    )
    # Its penalty is alpha / (2 · batch size) · Σ w².
    space = {
        "learning_rate_init": loguniform(*LR),
        "alpha": loguniform(*np.multiply(L2, task.batch_size)),
    }
    options = {"cv": folds, "scoring": "neg_log_loss", "refit": False, "random_state": 0}
    start = time.perf_counter()
    with warnings.catch_warnings(action="ignore"):
        search = RandomizedSearchCV(model, space, n_iter=trials, n_jobs=cores, **options)
        search.fit(*task.train)
    return Outcome(-search.best_score_, time.perf_counter() - start)


def optuna_and_torch(task: Task, trials: int, seed: int, prune: bool) -> Outcome:
    """Optuna's default sampler on a lean PyTorch loop: no data loader, and fused Adam."""
    import optuna
    import torch
    from torch import nn

    x, y, x_valid, y_valid = map(torch.from_numpy, (*task.train, *task.valid))

    def network(dropout: float) -> nn.Module:
        layers: list[nn.Module] = []
        for inputs, outputs in itertools.pairwise(task.widths):
            dense = nn.Linear(inputs, outputs)
            std = inputs**-0.5 / 0.8796  # LeCun's truncated normal, as in Flax
            nn.init.trunc_normal_(dense.weight, 0, std, -2 * std, 2 * std)
            nn.init.zeros_(dense.bias)
            layers += [dense, nn.ReLU(inplace=True), nn.Dropout(dropout)]
        return nn.Sequential(*layers[:-2])

    def objective(trial: Any) -> float:
        lr, l2 = (trial.suggest_float(n, *r, log=True) for n, r in (("lr", LR), ("l2", L2)))
        torch.manual_seed(seed)
        model, best = network(trial.suggest_float("dropout", *DROPOUT)), np.inf
        weights, biases = (list(model.parameters())[first::2] for first in (0, 1))
        groups = [{"params": weights, "weight_decay": l2}, {"params": biases}]
        optimizer = torch.optim.Adam(groups, lr, fused=True)
        for epoch in range(task.epochs):
            model.train()
            for batch in torch.randperm(len(x)).split(task.batch_size):
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(x[batch]), y[batch]).backward()
                optimizer.step()
            with torch.no_grad():
                best = min(best, nn.functional.cross_entropy(model.eval()(x_valid), y_valid).item())
            trial.report(best, epoch)
            if prune and trial.should_prune():
                raise optuna.TrialPruned
        return best

    optuna.logging.set_verbosity(optuna.logging.WARNING)
    torch.set_flush_denormal(True)  # as XLA does; dead units would otherwise slow it severalfold
    start = time.perf_counter()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=seed))
    study.optimize(objective, trials)
    return Outcome(study.best_value, time.perf_counter() - start)
