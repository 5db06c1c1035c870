"""How strong the attacks are, and every defence under one that knows of it.

attacks    PGD, Foolbox's PGD and the worst case, on Wong's fast adversarial training
defences   Wong's network, trained or guarded in each way, on 20,000 rows
"""

import argparse
import functools
import warnings
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import timing
from attack_models import as_tensor, in_torch

import jreg
from jreg import attacks, defences, guards, models
from jreg.data import sources
from jreg.studies.adversarial import Wong, recipe_of

BOUNDS, KEY = (0, 1), jax.random.key(0)


def trained(
    rows: Any, seeds: int, model: nn.Module | None = None, stop: bool = False, **methods: Any
) -> jreg.Run:
    """Wong's protocol: 10 epochs, in batches of 100.

    To `stop` is to keep the epoch that is most robust on the last 1,000 rows, which are set aside.
    """
    options: dict[str, Any] = {"epochs": 10, "batch_size": 100}
    if stop:
        methods["metrics"] = {"robust": defences.robust_accuracy(0.3, BOUNDS, steps=20)}
        options |= {"valid": [part[-1000:] for part in rows], "monitor": "robust"}
        rows = [part[:-1000] for part in rows]

    recipe = recipe_of(model or Wong(), **methods)
    return jreg.fit(recipe, jreg.population(seeds=seeds), *rows, **options)


def under_foolbox(variables: Any, x: np.ndarray, y: np.ndarray) -> float:
    """The accuracy under 10 restarts of 50 steps of 0.01."""
    import foolbox
    import torch

    torch.manual_seed(0)
    model = foolbox.PyTorchModel(in_torch(variables).eval().requires_grad_(False), BOUNDS)
    attack = foolbox.attacks.LinfPGD(abs_stepsize=0.01, steps=50)
    images, labels = as_tensor(x), torch.tensor(y).long()
    standing = torch.nonzero(model(images).argmax(1) == labels)[:, 0]
    for _ in range(10):
        if not len(standing):
            break
        fell = [attack(model, images[r], labels[r], epsilons=0.3)[2] for r in standing.split(256)]
        standing = standing[~torch.cat(fell)]
    return len(standing) / len(y)


def all_attacks(train: Any, test: Any, options: Any) -> None:
    def accuracy(model: Any, x: Any) -> float:
        return float((model.predict(x).argmax(1) == test[1][: len(x)]).mean())

    run = trained(
        train,
        options.seeds,
        stop=True,
        transforms=[defences.adversarial(0.3, BOUNDS, attack="fast")],
    )
    (x, y), table = (part[: options.rows] for part in test), []
    for seed in range(options.seeds):
        model = run.ensemble([seed])
        found = attacks.pgd(KEY, model, *test, 0.3, 50, 0.01, bounds=BOUNDS, restarts=10)
        worst = attacks.worst_case(KEY, model, x, y, 0.3, bounds=BOUNDS).accuracy
        peer = under_foolbox(run.variables(seed), x, y)
        shares = (
            accuracy(model, test[0]),
            accuracy(model, found),
            accuracy(model, found[: len(x)]),
            peer,
            worst,
        )
        table.append([seed, *(f"{share:.2%}" for share in shares)])
    some = f"on {len(x):,} rows: PGD", "Foolbox's PGD", "worst case"
    timing.print_table(["seed", "clean", "PGD", *some], table)


def all_defences(train: Any, test: Any, options: Any) -> None:
    some = [part[:20_000] for part in train]
    fit, epsilon = functools.partial(trained, some, options.seeds), options.epsilon
    against = functools.partial(defences.adversarial, epsilon, BOUNDS)
    found: dict[str, Any] = {"none": fit()}
    found["noise"] = fit(transforms=[defences.noise(epsilon, BOUNDS)])
    found["FGSM"] = fit(transforms=[against(attack="fgsm")])
    found["fast FGSM"] = fit(transforms=[against(attack="fast")])
    found["PGD"] = fit(transforms=[against()])
    found["virtual"] = fit(penalties=[defences.virtual_adversarial(1.0, epsilon, norm="inf")])
    found["input gradient"] = fit(penalties=[defences.input_gradient(epsilon, power=1)])
    found["RBF output"] = fit(Wong(head=models.RBFOutput, abstains=True))
    plain = found["none"].ensemble([0])
    found["detector"] = guards.detector(KEY, plain, *some, epsilon, bounds=BOUNDS, epochs=3)
    found["purifier"] = guards.purifier(KEY, plain, *some, epsilon, bounds=BOUNDS)
    x, y = (part[: options.rows] for part in test)
    with warnings.catch_warnings(action="ignore", category=jreg.Notice):
        outcome = jreg.attack(found, x, y, epsilon=[epsilon / 3, epsilon], bounds=BOUNDS)
    unaware, table = attacks.pgd(KEY, plain, x, y, epsilon, bounds=BOUNDS), outcome.table()

    def withstood(model: Any) -> str:
        logits = attacks.Subject.of(model.ensemble([0]) if isinstance(model, jreg.Run) else model)
        clean, attacked = (np.asarray(logits(rows)).argmax(1) for rows in (x, unaware))
        return f"{np.mean((clean == y) & ((attacked == y) | (attacked == 10))):.3f}"

    table["unaware"] = list(map(withstood, found.values()))
    timing.print_table(list(table), table.to_numpy().tolist())
    print(outcome.caption, *outcome.notes, sep="\n")
    if options.out:
        outcome.save(options.out)


if __name__ == "__main__":
    studies = {"attacks": all_attacks, "defences": all_defences}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("source", nargs="?", default="mnist", help="or a folder of its IDX files")
    parser.add_argument("--seeds", type=int, default=2)
    parser.add_argument("--rows", type=int, default=1000, help="the first so many test rows")
    parser.add_argument("--epsilon", type=float, default=0.3, help="for the defences")
    parser.add_argument("--out", help="a folder for the defences' report")
    options = parser.parse_args()
    parts = sources.read(options.source)
    train, test = (
        ((x[..., None] / 255).astype(np.float32), y) for x, y in (parts.train, parts.test)
    )
    print(timing.machine(), end="\n\n")
    studies[options.study](train, test, options)
