"""Defences, and the evaluation that judges them."""

import dataclasses
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.datasets import load_digits, make_moons

import jreg
from jreg import attacks, defences, guards, losses, models, optim
from jreg.cli import predictions
from jreg.data.encoding import Encoding
from tests import toys
from tests.toys import ROOT, assert_close

RNG, KEY, FREE, BOUNDS = np.random.default_rng(0), jax.random.key(0), (-np.inf, np.inf), (0, 16)
PIXELS, DIGITS = load_digits(return_X_y=True)
TRAIN, TEST = (PIXELS[:1400], DIGITS[:1400]), (PIXELS[1400:1528], DIGITS[1400:1528])
ENCODING = Encoding.learn(*TRAIN, classify=True)  # each pixel has its own scale, and some have 0
W = RNG.standard_normal((4, 3), np.float32)
BATCH = jreg.Batch(toys.X[:6], toys.Y[:6], np.float32([1, 2, 1, 0, 1, 3]), {"own": np.arange(6)})
QUICK = {"steps": 10, "queries": 30}


def linear(x):
    return x @ W


def recipe(h):
    threat = {"bounds": BOUNDS, "scale": ENCODING.x_scale}
    return jreg.Recipe(
        model=models.MLP(hidden=(64,), outputs=10),
        loss=losses.cross_entropy,
        optimizer=optim.adam(1e-2),
        transforms=[defences.adversarial(h["epsilon"], attack="fast", **threat)],
        metrics={"robust": defences.robust_accuracy(1.5, random_start=False, **threat)},
    )


@pytest.fixture(scope="module")
def run():
    members, valid = (
        jreg.population(jreg.grid(epsilon=[0, 1.5]), seeds=2),
        (PIXELS[1528:], DIGITS[1528:]),
    )
    return jreg.fit(
        recipe, members, *TRAIN, epochs=15, valid=valid, monitor="robust", encoding=ENCODING
    )


@pytest.fixture(scope="module")
def found(run):
    return jreg.attack(run, *TEST, epsilon=1.5, bounds=BOUNDS, **QUICK)


def test_a_mix_has_each_row_clean_and_attacked_under_their_shares():
    mixed = defences.adversarial(0.2, FREE, attack="fgsm", share=0.25)(KEY, linear, BATCH)
    slope = (jax.nn.softmax(linear(BATCH.x)) - np.eye(3)[BATCH.y]) @ W.T
    assert_close(mixed.x, np.concatenate([BATCH.x, BATCH.x + 0.2 * np.sign(slope)]))
    assert_close(mixed.weight, np.concatenate([0.75 * BATCH.weight, 0.25 * BATCH.weight]))
    np.testing.assert_array_equal(mixed.extras["own"], [*range(6)] * 2)


def test_only_the_fast_attack_goes_without_clean_rows_by_default():
    for attack, shares in {"fast": [1], "fgsm": [0.5, 0.5], "pgd": [0.5, 0.5]}.items():
        mixed = defences.adversarial(0.2, FREE, attack=attack)(KEY, linear, BATCH)
        assert_close(mixed.weight, np.outer(shares, BATCH.weight).ravel())


def test_noise_goes_as_far_as_an_attack_in_raw_units():
    scale = [0, 0, 0, 0], [1, 2, 4, 0.5]
    for norm in ("inf", "2"):
        raw = (
            defences.noise(0.3, FREE, norm=norm, scale=scale)(KEY, None, BATCH).x - BATCH.x
        ) / np.array([scale[1]])
        assert_close(np.linalg.norm(raw, float(norm), axis=1), np.full(6, 0.3))


def test_adversarial_training_of_a_linear_regression_is_its_closed_form():
    """Against it, the squared error becomes (|error| + ε |w|₁)²."""
    x, y = toys.X, toys.X @ W[:, :1]
    start = {"params": {"Dense_0": {"kernel": W[:, 1:2], "bias": np.zeros(1)}}}
    parts = {"model": models.MLP(hidden=(), outputs=1), "loss": losses.squared}
    attack = defences.adversarial(0.1, FREE, attack="fgsm", share=1, loss=losses.squared)
    options = {"epochs": 1, "batch_size": None, "init": start}
    trained = toys.fit_one(x, y, options, transforms=[attack], **parts)
    slope = jax.grad(lambda w: ((abs(x @ w - y) + 0.1 * abs(w).sum()) ** 2).mean())(W[:, 1:2])
    assert_close(trained.variables(0)["params"]["Dense_0"]["kernel"], W[:, 1:2] - 0.1 * slope)
    with pytest.raises(ValueError, match="needs class labels"):
        toys.fit_one(x, y, transforms=[defences.adversarial(0.1, FREE)], **parts)


def test_the_input_gradient_of_softmax_regression():
    context = SimpleNamespace(batch=BATCH, apply=linear, loss=losses.cross_entropy)
    slope = (jax.nn.softmax(linear(BATCH.x)) - np.eye(3)[BATCH.y]) @ W.T
    for power in (1, 2):
        expected = 3 * np.average((abs(slope) ** power).sum(1), weights=BATCH.weight)
        assert defences.input_gradient(3.0, power=power)(context) == pytest.approx(expected, 1e-4)


def test_the_virtual_attack_on_two_classes_runs_along_the_weights():
    w, x = W[:, 0], 0.1 * BATCH.x
    context = SimpleNamespace(batch=BATCH._replace(x=x), apply=lambda x: x @ w, key=KEY)
    each = [
        np.average(
            [
                stats.entropy(*(jax.nn.softmax(np.array([0, z + d])) for d in (0, shift)))
                for z in x @ w
            ],
            weights=BATCH.weight,
        )
        for shift in 0.2 * np.linalg.norm(w) * np.array([-1, 1])
    ]
    assert defences.virtual_adversarial(1.0, 0.2)(context) == pytest.approx(np.mean(each), 0.03)


def test_unlabelled_rows_find_the_gap_between_two_moons():
    x, y = make_moons(600, noise=0.06, random_state=0)
    few = np.array([[-0.9, 0.4], [0, 1], [0.6, 0.8], [0.4, -0.3], [1, -0.5], [1.9, 0.1]])

    def recipe(h):
        smooth = defences.virtual_adversarial(h["strength"], 0.2, unlabelled="pool", draws=16)
        model = models.MLP(hidden=(32, 32), outputs=2)
        return jreg.Recipe(
            model=model, loss=losses.cross_entropy, optimizer=optim.adam(1e-2), penalties=[smooth]
        )

    members, extras = (
        jreg.population(jreg.grid(strength=[0.0, 3.0])),
        {"pool": defences.dealt(x, 6)},
    )
    run = jreg.fit(recipe, members, few, np.repeat([0, 1], 3), epochs=1000, extras=extras)
    alone, helped = (run.predict_members(x).argmax(2) == y).mean(1)
    assert alone < 0.9 and helped > 0.97


def test_rows_that_do_not_fit_the_threat_are_refused_before_training():
    def fit(transform, **options):
        toys.fit_one(options=options, transforms=[transform])

    with pytest.raises(ValueError, match="outside the bounds of adversarial, 0 to 1"):
        fit(defences.adversarial(0.1, (0, 1)))
    with pytest.raises(ValueError, match=r"scale=encoding\.x_scale"):
        fit(defences.noise(0.1, FREE), encoding=Encoding.learn(toys.X, toys.Y, classify=True))


def test_training_against_an_attack_resists_it_and_stops_on_robust_accuracy(run, found):
    curve = found.curve.set_index(["model", "epsilon"])["accuracy"]
    assert curve["epsilon=1.5", 1.5] > curve["epsilon=0", 1.5] + 0.3 and not found.notes
    best = run.history.groupby("member")["valid_robust"].max()
    np.testing.assert_array_equal(run.members["valid_robust"], best)
    summary = run.summary(TEST).iloc[0]
    assert summary["epsilon"] == 1.5
    members = [run.ensemble([member]) for member in (2, 3)]
    short = [m.predict(attacks.iterative(m, *TEST, 1.5, 10, bounds=BOUNDS)) for m in members]
    assert summary["test_robust"] == pytest.approx(
        (np.argmax(short, 2) == TEST[1]).mean(), abs=0.01
    )
    assert summary["test_robust"] >= curve["epsilon=1.5", 1.5]


def test_the_curve_and_the_transfers_agree_with_the_rows(run, found):
    clean = (run.predict_members(TEST[0]).argmax(2) == TEST[1])[2:]
    first = found.curve.iloc[0]
    interval = np.ravel(jreg.statistics.score_rows(clean[None]).estimate().compute_interval())
    assert (first["accuracy"], first["over"]) == (pytest.approx(clean.mean()), "seeds and rows")
    assert first[["accuracy_low", "accuracy_high"]].tolist() == pytest.approx(interval, abs=1e-5)
    assert found.curve.groupby("model")["accuracy"].is_monotonic_decreasing.all()
    transfer = found.transfer.set_index(["source", "target"])
    assert transfer["rate"]["epsilon=0", "epsilon=0"] > transfer["rate"]["epsilon=0", "epsilon=1.5"]
    sample = found.samples["epsilon=0"]
    assert run.ensemble([0]).predict(sample.attacked).argmax(1).tolist() == sample.predictions
    assert (abs(sample.attacked - sample.clean).max(1) <= sample.epsilons).all()


def test_one_model_has_an_interval_over_rows_and_its_name_stays_text(run, tmp_path):
    name = "=<script>$x$"
    alone = jreg.attack({name: run.ensemble([2])}, *TEST, epsilon=[1], bounds=BOUNDS, **QUICK)
    last = alone.curve.iloc[-1]
    wilson = stats.binomtest(round(128 * last["accuracy"]), 128).proportion_ci(method="wilson")
    assert tuple(last[["accuracy_low", "accuracy_high"]]) == pytest.approx(wilson)
    alone.save(tmp_path)
    assert "<script>" not in (tmp_path / "report.html").read_text("utf-8")
    assert pd.read_csv(tmp_path / "curve.csv")["model"][0] == f"'{name}"
    with pytest.raises(FileExistsError):
        alone.save(tmp_path)


@pytest.mark.parametrize("combine", ["mean", "vote"])
def test_an_ensembles_logits_are_its_predictions_and_never_saturate(run, combine):
    ensemble = run.ensemble([0, 1, 2], weights=[2, 2, 3], combine=combine)
    logits = jax.jit(ensemble.logits)(TEST[0])
    assert_close(np.exp(logits) if combine == "mean" else logits, ensemble.predict(TEST[0]), 1e-4)

    def sharpened(part):
        params = dict(part.trained.variables["params"])
        params["Dense_1"] = jax.tree.map(lambda leaf: 1000 * leaf, params["Dense_1"])
        return part._replace(trained=part.trained._replace(variables={"params": params}))

    sharp = dataclasses.replace(ensemble, parts=tuple(map(sharpened, ensemble.parts)))
    assert sharp.score(attacks.pgd(KEY, sharp, *TEST, 5, 10, bounds=BOUNDS), TEST[1])["loss"] > 1
    assert (sharp.predict(attacks.fgsm(sharp, *TEST, 8, BOUNDS)).argmax(1) == TEST[1]).mean() < 0.1


def test_named_columns_and_labels_reach_a_binary_ensemble():
    frame, names = pd.DataFrame(toys.X, columns=list("abcd")), np.array(["x", "y", "z"])[toys.Y]
    model = toys.fit_one(frame, names, {"encoding": Encoding.learn(frame, names, classify=True)})
    expected = attacks.fgsm(model.ensemble().logits, toys.X, toys.Y, 0.1, FREE, key=KEY)
    assert_close(attacks.fgsm(model.ensemble(), frame[list("dcba")], names, 0.1, FREE), expected)
    parts = {"model": models.MLP(hidden=(), outputs=1), "loss": losses.logistic}
    binary = toys.fit_one(y=(toys.Y == 0) * 1.0, **parts).ensemble()
    wrong = binary.predict(attacks.fgsm(binary, toys.X, toys.Y == 0, 9, FREE))[:, 0] > 0.5
    np.testing.assert_array_equal(wrong, toys.Y != 0)


def test_an_rbf_layer_abstains_far_from_the_data():
    model = models.MLP(hidden=(), outputs=3, head=models.RBFOutput)
    run = toys.fit_one(options={"epochs": 60}, model=model)
    ensemble = run.ensemble()
    assert ensemble.abstains and ensemble.score(*toys.VALID)["accuracy"] > 0.75
    assert (ensemble.predict(30 * RNG.standard_normal((50, 4))).argmax(1) == 3).all()
    table = predictions._table(run, ensemble, np.float32([[2, 0, 0, 0], [50, 50, 50, 50]]))
    assert table["prediction"].tolist() == [0, None] and table["abstain"][1] > 0.99


def test_guards_stop_an_attack_on_the_classifier_but_not_one_that_knows_of_them(run):
    plain, (x, y) = run.ensemble([0]), TEST
    unaware = attacks.pgd(KEY, plain, x, y, 2.5, bounds=BOUNDS)
    assert (plain.predict(unaware).argmax(1) == y).mean() < 0.1
    detector = guards.detector(KEY, plain, *TRAIN, 2.5, bounds=BOUNDS, false_alarms=0.05)
    assert detector.flagged(x).mean() < 0.15 and detector.flagged(unaware).mean() > 0.9
    np.testing.assert_array_equal(detector(x).argmax(1) == 10, detector.flagged(x))
    assert_close(detector(x)[:, :10], plain.logits(jnp.asarray(x)))
    purifier = guards.purifier(KEY, plain, *TRAIN, 2.5, bounds=BOUNDS)
    assert (purifier(unaware).argmax(1) == y).mean() > 0.75
    assert purifier.history["squared_error"].iloc[-1] < purifier.history["squared_error"][0] / 2
    for guarded in (detector, purifier):
        aware = guarded(attacks.pgd(KEY, guarded, x, y, 2.5, bounds=BOUNDS)).argmax(1)
        assert ((aware != y) & (aware != 10)).mean() > 0.3


def test_the_command_attacks_a_runs_test_rows_and_says_what_it_lacks(command):
    np.savez("rows.npz", x=toys.X.reshape(-1, 2, 2), y=toys.Y)
    config = ROOT / "configs/adversarial.toml"
    changes = ["data.source=rows.npz", "recipe.bounds=[-9, 9]", "recipe.adversarial=noise"]
    changes += ["population.seeds=1", "fit.epochs=2", "fit.monitor=", "recipe.robust_epsilon="]
    changes += [
        f"recipe.{name}=0.1" for name in ("affine", "input_gradient", "virtual_adversarial")
    ]
    command("run", config, "--out", "run", *(f"--set={change}" for change in changes))
    with pytest.raises(SystemExit, match="give --epsilon RADIUS, in the inputs' own units"):
        command("attack", "run", "--norm", "2")
    with pytest.raises(SystemExit, match="not a number within the bounds"):
        command("attack", "run", "--bounds", "0", "1")
    with pytest.raises(SystemExit, match="holds another run"):
        command("attack", "run", "--out", "run")
    np.savez("rows.npz", x=toys.X.reshape(-1, 2, 2)[::-1], y=toys.Y)
    with pytest.raises(SystemExit, match="has changed since"):
        command("attack", "run")
    assert not list(Path("runs").iterdir())
    with pytest.raises(SystemExit, match="adversarial needs bounds"):
        command("run", config, "--set", "recipe.bounds=")
