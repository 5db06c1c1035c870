import pickle
from pathlib import Path

import imagecodecs
import jax
import numpy as np
import pytest
from matplotlib.figure import Figure
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from sklearn.base import clone
from sklearn.datasets import load_sample_image

import jreg
from jreg import losses, models, optim, sparse
from jreg.estimators import SparseCoding
from tests.sparse.samples import ATOMS, D, X, planted

COLOUR = load_sample_image("china.jpg")[40:136, 200:296].astype(np.float32)
GREY = COLOUR.mean(2)


def noisy(image, sigma=20):
    return image + sigma * np.random.default_rng(0).standard_normal(image.shape, np.float32)


def psnr(image, clean):
    return 10 * np.log10(255**2 / np.mean((image - clean) ** 2))


def test_denoising_gains_from_learning_at_any_scale():
    learned, fixed = sparse.denoise(noisy(GREY), 20), sparse.denoise(noisy(GREY), 20, iterations=0)
    assert psnr(learned, GREY) > psnr(fixed, GREY) > psnr(noisy(GREY), GREY) + 3
    for scale in (1e-6, 1e6):
        scaled = sparse.denoise(noisy(GREY) * np.float32(scale), 20 * scale, iterations=0)
        assert psnr(scaled / scale, fixed) > 60


def test_images_with_nothing_to_remove_come_back():
    assert_array_equal(sparse.denoise(GREY, 0), GREY)
    assert_array_equal(sparse.denoise(np.full((30, 30), 7)), 7)
    with pytest.raises(ValueError, match="too few to tell their noise: give sigma"):
        sparse.denoise(GREY[:2, :2])
    with pytest.raises(ValueError, match="row 0 of the image has NaN"):
        sparse.denoise(GREY * np.nan, 20)
    with pytest.raises(ValueError, match="up to 4 channels"):
        sparse.denoise(COLOUR.T, 20)


@pytest.mark.parametrize("sigma", [10, 40])
def test_the_noise_level_is_found_despite_a_blank_border(sigma):
    image = noisy(load_sample_image("flower.jpg")[100:340, 150:450].astype(np.float32), sigma)
    for own in (image, image[..., 0], np.pad(image[..., 0], 60, constant_values=100)):
        assert sparse.noise_level(own) == pytest.approx(sigma, rel=0.08)


def test_inpainting_fills_scattered_pixels_and_holes_and_keeps_the_rest():
    rows, columns = np.indices((40, 40))
    clean = (100 + 50 * np.cos(rows * 0.8) * np.cos(columns * 0.4)).astype(np.float32)
    scattered = np.random.default_rng(0).random(clean.shape) < 0.5
    filled = sparse.inpaint(np.where(scattered, clean, np.nan), scattered)
    assert_array_equal(filled[scattered], clean[scattered])
    assert abs(filled - clean)[~scattered].mean() < 2
    ramp, around = 3.0 * rows, (abs(rows - 20) > 9) | (abs(columns - 20) > 9)
    assert abs(sparse.inpaint(ramp * around, around) - ramp)[~around].mean() < 8
    with pytest.raises(ValueError, match="no pixel is"):
        sparse.inpaint(clean, 0 * around)


@pytest.mark.parametrize(("clean", "dtype"), [(GREY, np.uint8), (COLOUR, np.uint16)])
def test_the_command_denoises_and_keeps_the_depth(command, clean, dtype):
    step = np.iinfo(dtype).max // 255
    given = (noisy(clean).clip(0, 255) * step).round().astype(dtype)
    imagecodecs.imwrite("in.png", given)
    assert "an estimated σ" in command("denoise", "in.png", "out.png")
    written = imagecodecs.imread("out.png")
    assert (written.shape, written.dtype) == (given.shape, dtype)
    assert psnr(written / step, clean) > psnr(given / step, clean) + 3
    assert len(np.unique(written)) > 100 * step**0.5


def test_the_way_that_a_picture_is_saved_changes_nothing(command):
    grey = Image.fromarray(noisy(GREY).clip(0, 255).astype(np.uint8))
    grey.save("plain.png")
    command("denoise", "plain.png", "expected.png", "--sigma", 20)
    for mode in ("RGB", "P", "LA"):
        saved = grey.convert(mode)
        if mode == "LA":
            saved.putalpha(grey)
        saved.save("in.png", dpi=(300, 300), icc_profile=b"a profile")
        command("denoise", "in.png", "out.png", "--sigma", 20)
        with Image.open("out.png") as out, Image.open("expected.png") as expected:
            assert_array_equal(out.convert("L"), expected)
            assert (out.info["icc_profile"], round(out.info["dpi"][0])) == (b"a profile", 300)
    assert_array_equal(imagecodecs.imread("out.png")[..., 1], grey)


def test_the_command_refuses_what_it_cannot_do_and_loses_nothing(command):
    picture = Image.fromarray(GREY.astype(np.uint8))
    picture.save("in.png")
    picture.save("photo.png", "JPEG")
    picture.save("film.png", save_all=True, append_images=[picture.rotate(90)])
    data = Path("in.png").read_bytes()
    Path("cut.png").write_bytes(data[:1000])
    Path("huge.png").write_bytes(data[:16] + (20_000).to_bytes(4) * 2 + data[24:])
    Path("out.png").write_text("kept")
    for arguments, message in [
        (["photo.png", "out.png"], "is not a PNG file"),
        (["film.png", "out.png"], "is an animation"),
        (["cut.png", "out.png"], "is damaged"),
        (["huge.png", "out.png"], "the limit is 100,000,000"),
        (["in.png", "in.png"], "is the input"),
        (["in.png", "out.jpg"], "end its name in .png"),
        (["in.png", "out.png", "--sigma", -1], "sigma must be finite and at least 0"),
    ]:
        with pytest.raises(SystemExit, match=message):
            command("denoise", *arguments)
    assert Path("out.png").read_text() == "kept" and Path("in.png").read_bytes() == data


def test_the_transformer_codes_by_the_rule_that_it_learned_with():
    signals = planted(0, 1500, noise=0.1)[1]
    greedy = SparseCoding(ATOMS, method="ksvd", n_nonzero=3).fit(signals)
    codes = pickle.loads(pickle.dumps(greedy)).transform(signals[:40])
    assert ((codes != 0).sum(1) == 3).all() and not hasattr(greedy, "partial_fit")
    assert np.linalg.norm(greedy.inverse_transform(codes) - signals[:40], axis=1).mean() < 0.4
    relaxed = SparseCoding(ATOMS, method="alternation", iterations=2).fit(signals)
    assert relaxed.strength_ == pytest.approx(1.2 * np.sqrt(np.mean(signals**2)))
    expected = sparse.lasso(relaxed.components_, X, relaxed.strength_).codes
    assert_array_equal(relaxed.set_params(strength=9).transform(X), expected)
    assert len(relaxed.get_feature_names_out()) == ATOMS
    with pytest.raises(ValueError, match="method='ksvd' takes no strength"):
        clone(greedy).set_params(strength=0.1).fit(signals)


def test_the_transformer_learns_in_parts():
    signals, coder = planted(0, 1024)[1][:, :4], SparseCoding(5, strength=0.1)
    whole = clone(coder).partial_fit(signals).components_
    assert_allclose(
        coder.partial_fit(signals[:512]).partial_fit(signals[512:]).components_, whole, atol=1e-4
    )


def test_the_plot_shows_each_atom_at_full_contrast():
    picture = jreg.plots.atoms([[2, 0, 0, -2], [0, 1, 0, 0]], Figure().subplots()).images[0]
    drawn = picture.get_array()[:-1, :-1, 0]  # less the last gutters
    assert_array_equal(drawn, [[1, 0.5, 1, 0.5, 1], [0.5, 0, 1, 0.5, 0.5]])
    assert len(jreg.plots.atoms(D, Figure().subplots()).lines) == ATOMS
    with pytest.raises(ValueError, match=r"20 features cannot be drawn in the shape \(4, 4\)"):
        jreg.plots.atoms(D, shape=(4, 4))


def test_the_engine_trains_a_k_sparse_autoencoder():
    signals, model = planted(0, 1500)[1], models.KSparseAutoencoder(hidden=100, k=4)
    recipe = jreg.Recipe(model=model, loss=losses.squared, optimizer=optim.adam(0.01))
    run = jreg.fit(lambda h: recipe, jreg.population(), signals, signals, epochs=40)
    params = jax.tree.map(np.asarray, run.variables(0)["params"])
    units = X @ params["encoder"]["kernel"] + params["encoder"]["bias"]
    codes = np.where(units >= np.sort(units)[:, -4:-3], units, 0)
    expected = codes @ params["encoder"]["kernel"].T + params["decoder"]["bias"]
    assert_allclose(run.predict_members(X)[0], expected, atol=1e-4)
    assert run.members["train_loss"][0] < 0.3 * (signals**2).sum(1).mean()
