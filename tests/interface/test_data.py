import functools
import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

from jreg.data import public, sources
from jreg.data.encoding import Encoding

IMAGES, LABELS = np.arange(24, dtype=np.uint8).reshape(4, 2, 3), np.arange(4, dtype=np.uint8)


def write_idx(folder, suffix=".gz", joint="-"):
    folder.mkdir(exist_ok=True)
    for part in ("train", "t10k"):
        for name, array in [("images", IMAGES), ("labels", LABELS)]:
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content += array.tobytes()
            path = folder / f"{part}-{name}{joint}idx{array.ndim}-ubyte{suffix}"
            path.write_bytes(gzip.compress(content) if suffix else content)
    return folder


@pytest.mark.parametrize(("suffix", "joint"), [(".gz", "-"), ("", "-"), ("", ".")])
def test_an_idx_folder_reads_as_published_or_unpacked(tmp_path, suffix, joint):
    np.save(tmp_path / "predictions.npy", LABELS)  # which doesn't make it a folder of arrays
    parts = sources.read(str(write_idx(tmp_path, suffix, joint)))
    np.testing.assert_equal((parts.train, parts.test), ((IMAGES, LABELS),) * 2)


@pytest.mark.parametrize(("suffix", "message"), [(".gz", "not a whole gzip"), ("", "header says")])
def test_a_cut_idx_file_is_named(tmp_path, suffix, message):
    path = write_idx(tmp_path, suffix) / f"train-images-idx3-ubyte{suffix}"
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match=f"{path.name}.* {message}"):
        sources.read(str(tmp_path))


@pytest.mark.parametrize("names", [("x", "y"), ("X", "y"), ("x_train", "y_train")])
def test_an_npz_file_reads_under_the_usual_names(tmp_path, names):
    np.savez(tmp_path / "d.npz", **dict(zip(names, (IMAGES, LABELS), strict=True)))
    np.testing.assert_equal(sources.read(str(tmp_path / "d.npz")).train, (IMAGES, LABELS))


def test_an_npz_file_is_never_unpickled(tmp_path):
    np.savez(tmp_path / "d.npz", x=IMAGES, y=np.array([{}] * 4))
    with pytest.raises(ValueError, match="does not hold plain NumPy arrays"):
        sources.read(str(tmp_path / "d.npz"))


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """A local server that stands in for MNIST's."""
    folder = write_idx(tmp_path / "served")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    server = http.server.HTTPServer(("127.0.0.1", 0), handler)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    sums = [hashlib.md5((folder / name).read_bytes()).hexdigest() for name in public._FILES]
    monkeypatch.setitem(
        public.DOWNLOADS, "mnist", (f"http://127.0.0.1:{server.server_port}/", *sums)
    )
    monkeypatch.setenv("JREG_DATA", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield folder
    server.shutdown()
    server.server_close()


def test_a_public_set_is_downloaded_once(mirror):
    first = sources.read("mnist")
    for path in mirror.iterdir():
        path.unlink()
    np.testing.assert_equal((first.train, sources.read("mnist").test), ((IMAGES, LABELS),) * 2)


def test_a_download_with_the_wrong_sum_is_refused(mirror):
    (mirror / public._FILES[0]).write_text("<html>Sign in</html>")
    with pytest.raises(OSError, match="could not download mnist"):
        sources.read("mnist")


def test_setting_rows_aside_splits_each_class_and_loses_none():
    y = np.repeat([0, 1, 2], [80, 19, 1])
    (rest, kept), (aside, moved) = sources.set_aside((np.arange(100), y), 0.2, 0, stratify=True)
    assert sorted([*rest, *aside]) == list(range(100))
    assert abs(np.bincount(moved, minlength=3) - [16, 4, 0]).max() <= 1
    assert set(kept) == {0, 1, 2}


def test_a_constant_column_maps_to_zero_and_a_tiny_one_is_still_scaled():
    x = np.array([[0.1, 1e-20, 1e9], [0.1, 2e-20, 1e9 + 1], [0.1, 3e-20, 1e9 + 2]])
    scaled = Encoding.learn(x, [0, 1, 0], classify=True).inputs(x)
    np.testing.assert_allclose(scaled, np.outer([-1, 0, 1], [0, 1, 1]) * 1.5**0.5, atol=1e-6)


def test_an_unseen_label_is_named():
    encoding = Encoding.learn(IMAGES, ["b", "a", "b", "a"], classify=True)
    assert encoding.targets(["b", "a"]).tolist() == [1, 0]
    with pytest.raises(ValueError, match=r"not in the training rows: \['c'\]"):
        encoding.targets(["c"])
