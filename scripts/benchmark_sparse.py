"""Time `jreg.sparse` beside SPAMS and scikit-learn, in one run.

python scripts/benchmark_sparse.py peers     patches of a photograph, against both
python scripts/benchmark_sparse.py shapes    16 to 1,024 features and 100 to a million signals
python scripts/benchmark_sparse.py others    the other solvers and learners
python scripts/benchmark_sparse.py memory    the peak for a million signals
"""

import argparse
import resource
import statistics
import warnings
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import timing

from jreg import parallel, sparse

COUNT, BATCHES, BATCH_SIZE = 10, 200, 512
KEY, THREADS = jax.random.key(0), parallel.cores()
SHAPES = [  # features, atoms, signals
    (16, 64, 200_000),
    (64, 256, 100),
    (64, 256, 3_000),
    (64, 256, 1_000_000),
    (256, 512, 20_000),
    (1024, 2048, 100),
    (1024, 2048, 10_000),
]
Job = Callable[[], Any]


def unit(rows: np.ndarray) -> np.ndarray:
    rows /= np.sqrt(np.einsum("ij,ij->i", rows, rows))[:, None]
    return rows


def photograph(count: int) -> np.ndarray:
    """8×8 patches, without their means and at unit length."""
    from sklearn.datasets import load_sample_image
    from sklearn.feature_extraction.image import extract_patches_2d

    image = load_sample_image("china.jpg").mean(2, np.float32)
    patches = extract_patches_2d(image, (8, 8), max_patches=2 * count, random_state=0)
    patches = patches.reshape(-1, 64) - patches.mean((1, 2))[:, None]
    return unit(patches[patches.std(1) > 1][:count])


def planted(features: int, atoms: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Random atoms, and unit signals of √features + 2 of them, with 10% of noise."""
    rng = np.random.default_rng(0)
    dictionary = unit(rng.standard_normal((atoms, features), np.float32))
    signals, used = np.empty((count, features), np.float32), int(features**0.5) + 2
    for part in np.array_split(signals, -(-count // 10_000)):
        part[:] = 0.1 * (used / features) ** 0.5 * rng.standard_normal(part.shape, np.float32)
        for _ in range(used):
            values = rng.standard_normal((len(part), 1), np.float32)
            part += values * dictionary[rng.integers(atoms, size=len(part))]
    return dictionary, unit(signals)


def objective(dictionary: Any, signals: np.ndarray, strength: float, codes: Any = None) -> float:
    """The lasso's mean objective on up to 20,000 signals: for `codes`, or else for SPAMS's."""
    import spams

    dictionary, signals = np.array(dictionary), signals[:20_000]
    if codes is None:
        codes = spams.lasso(signals.T, D=dictionary.T, lambda1=strength).T.toarray()
    codes = np.asarray(codes, float)
    errors = ((signals - codes @ dictionary) ** 2).sum(1)
    return float(np.mean(errors / 2 + strength * abs(codes).sum(1)))


def coders(atoms: np.ndarray, x: np.ndarray, strength: float) -> dict[str, dict[str, Job]]:
    """Both give compact codes. SPAMS wants columns, which the transposes are, without a copy."""
    import spams

    return {
        "OMP": {
            "jreg": lambda: sparse.omp(atoms, x, COUNT),
            "SPAMS": lambda: spams.omp(x.T, atoms.T, L=COUNT, eps=0.0, numThreads=THREADS),
        },
        "lasso": {
            "jreg": lambda: sparse.lasso(atoms, x, strength),
            "SPAMS": lambda: spams.lasso(x.T, D=atoms.T, lambda1=strength, numThreads=THREADS),
        },
    }


def learners(x: np.ndarray, atoms: int, strength: float) -> tuple[dict[str, Job], str]:
    """Both for 200 batches, and jreg for as few as come within 0.1% of SPAMS's objective."""
    import spams

    def theirs() -> np.ndarray:
        options = {"batchsize": BATCH_SIZE, "iter": BATCHES, "numThreads": THREADS}
        return spams.trainDL(x.T, K=atoms, lambda1=strength, verbose=False, **options).T

    def ours(steps: int) -> Job:
        return lambda: sparse.online(KEY, x, atoms, strength, steps, batch_size=BATCH_SIZE)

    target = statistics.median(objective(theirs(), x, strength) for _ in range(3))
    for steps in (25, 50, 75, 100, 150, 200, 300, 400):
        if objective(ours(steps)().dictionary, x, strength) <= 1.001 * target:
            break
    else:
        raise SystemExit("online learning did not reach SPAMS's objective")
    gain = objective(ours(BATCHES)().dictionary, x, strength) / target - 1
    jobs = {"jreg": ours(steps), "SPAMS": theirs, "jreg, 200 batches": ours(BATCHES)}
    return jobs, f"matched after {steps} batches; {gain:+.2%} after 200"


def with_scikit_learn(atoms: np.ndarray, x: np.ndarray, strength: float) -> dict[str, float]:
    """Seconds for its faster algorithm, with a process per core, scaled up from a tenth."""
    from sklearn.decomposition import MiniBatchDictionaryLearning, sparse_encode

    def best(*jobs: Job) -> float:
        return 10 * min(timing.seconds(job) for job in jobs * 2)

    def encode(algorithm: str) -> Job:
        options = {"n_nonzero_coefs": COUNT, "alpha": strength, "n_jobs": THREADS}
        return lambda: sparse_encode(x[: len(x) // 10], atoms, algorithm=algorithm, **options)

    def learn(algorithm: str) -> Job:
        options = {"alpha": strength, "fit_algorithm": algorithm, "n_jobs": THREADS}
        model = MiniBatchDictionaryLearning(len(atoms), dict_init=x[: len(atoms)], **options)
        batches = np.split(x[: BATCHES // 10 * BATCH_SIZE], BATCHES // 10)
        return lambda: [model.partial_fit(batch) for batch in batches]

    warnings.simplefilter("ignore")
    return {
        "OMP": best(encode("omp")),
        "lasso": best(encode("lasso_lars"), encode("lasso_cd")),
        "online": best(learn("lars"), learn("cd")),
    }


def lasso_gap(jobs: dict[str, Job], atoms: np.ndarray, x: np.ndarray, strength: float) -> str:
    codes = jax.tree.map(lambda leaf: leaf[:20_000], jobs["jreg"]()).codes
    return f"{objective(atoms, x, strength, codes) / objective(atoms, x, strength) - 1:+.0e}"


def peers(rounds: int) -> None:
    x, strength = photograph(51_200), 0.15
    online, matched = learners(x, 256, strength)
    atoms = online["SPAMS"]()
    tasks = coders(atoms, x, strength)
    errors = [
        objective(atoms, x, 0, tasks["OMP"]["jreg"]().codes[:20_000]) * 2,
        objective(atoms, x, 0, tasks["OMP"]["SPAMS"]().T.toarray()[:20_000]) * 2,
    ]
    notes = {
        "OMP": "squared error {:.4f} against {:.4f}".format(*errors),
        "lasso": f"objective {lasso_gap(tasks['lasso'], atoms, x, strength)} of SPAMS's",
        "online": matched,
    }
    for jobs in tasks.values():
        jobs["jreg, dense"] = lambda solve=jobs["jreg"]: solve().codes
    results = {
        name: timing.race(jobs, rounds) for name, jobs in (tasks | {"online": online}).items()
    }
    slow, rows = with_scikit_learn(atoms, x, strength), []
    for name, times in results.items():
        theirs = times.pop("SPAMS").warm
        for label, ours in times.items():
            ratios = f"{theirs:.3f} ({theirs / ours.warm:.2f}x)", f"{slow[name] / ours.warm:.0f}x"
            first = (f"{ours.cold:.1f}", notes[name]) if label == "jreg" else ("", "")
            rows.append([name + label.removeprefix("jreg"), f"{ours.warm:.3f}", *ratios, *first])
    timing.print_table(["", "jreg, s", "SPAMS", "scikit-learn", "cold", "result"], rows)


def shapes(rounds: int) -> None:
    print("| features, atoms, signals | OMP | lasso | its objective | online |")
    for features, size, count in SHAPES:
        (atoms, x), strength = planted(features, size, count), 0.8 / features**0.5
        tasks, cells = coders(atoms, x, strength), []
        for jobs in tasks.values():
            times = timing.race(jobs, rounds, least=0.1)
            ours, theirs = times["jreg"].warm, times["SPAMS"].warm
            cells.append(f"{ours:.2g} s ({theirs / ours:.2f}x; cold {times['jreg'].cold:.1f})")
        if tasks["OMP"]["SPAMS"]().nnz < 0.99 * COUNT * count:
            raise SystemExit("SPAMS's OMP stopped early, so the times do not compare")
        cells.append(lasso_gap(tasks["lasso"], atoms, x, strength))
        if count >= 20_000:
            jobs, matched = learners(x, size, strength)
            times = timing.race(jobs, 1)
            ratios = [times["SPAMS"].warm / times[n].warm for n in jobs if n != "SPAMS"]
            cells.append("{:.2f}x, or {:.2f}x for 200; ".format(*ratios) + matched)
        print(f"| {features}, {size}, {count:,} |", " | ".join(cells), "|", flush=True)


def others(rounds: int) -> None:
    from scipy.optimize import linprog

    (atoms, x), strength = planted(64, 256, 4096), 0.1
    few, both = x[:256], np.concatenate([atoms, -atoms]).T
    jobs = {
        "thresholding": (x, lambda: sparse.thresholding(atoms, x, COUNT)),
        "matching_pursuit": (x, lambda: sparse.matching_pursuit(atoms, x, COUNT)),
        "weak_matching_pursuit": (x, lambda: sparse.weak_matching_pursuit(atoms, x, COUNT)),
        "omp, to an error": (x, lambda: sparse.omp(atoms, x, error=0.1)),
        "iht": (x, lambda: sparse.iht(atoms, x, COUNT)),
        "feature_sign": (x, lambda: sparse.feature_sign(atoms, x, strength)),
        "irls": (few, lambda: sparse.irls(atoms, few, strength)),
        "basis_pursuit, with a bound": (few, lambda: sparse.basis_pursuit(atoms, few, error=0.1)),
        "basis_pursuit": (few, lambda: sparse.basis_pursuit(atoms, few)),
        "SciPy's linprog": (
            x[:16],
            lambda: [linprog([1] * 512, None, None, both, s).x for s in x[:16]],
        ),
        "ksvd, 10 iterations": (x, lambda: sparse.ksvd(KEY, x, 256, COUNT, 10)),
        "exact ksvd": (x, lambda: sparse.ksvd(KEY, x, 256, COUNT, 10, exact=True)),
        "alternation": (x, lambda: sparse.alternation(KEY, x, 256, strength, 10)),
    }
    times = timing.race({name: job for name, (_, job) in jobs.items()}, rounds)
    rows = [
        [n, f"{1e6 * t.warm / len(jobs[n][0]):,.1f}", f"{t.cold:.1f}"] for n, t in times.items()
    ]
    timing.print_table(["", "µs a signal", "cold, s"], rows)


def memory(_: int) -> None:
    atoms, x = planted(64, 256, 1_000_000)
    for name, solve in {"OMP": (sparse.omp, COUNT), "lasso": (sparse.lasso, 0.1)}.items():
        slots = solve[0](atoms, x, solve[1]).values.shape[1]
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        print(f"{name}: {slots} slots, and the process has reached {peak:.2f} GB")


if __name__ == "__main__":
    studies = {study.__name__: study for study in (peers, shapes, others, memory)}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("study", choices=studies)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(timing.machine("spams-bin", "scikit-learn"), end="\n\n")
    studies[options.study](options.rounds)
