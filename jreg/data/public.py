"""Named data sets: those that scikit-learn bundles, and those that are downloaded once."""

from pathlib import Path

import numpy as np
lazy import pooch
lazy from sklearn import datasets

from jreg.data import idx

BUNDLED = ("digits", "iris", "wine", "breast_cancer", "diabetes")

_FILES = (
    "train-images-idx3-ubyte.gz",
    "train-labels-idx1-ubyte.gz",
    "t10k-images-idx3-ubyte.gz",
    "t10k-labels-idx1-ubyte.gz",
)
# A name's address, and the published MD5 sums of its files.
DOWNLOADS = {
    "mnist": (  # LeCun, Cortes and Burges
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        "f68b3c2dcbeaaa9fbdd348bbdeb94873",
        "d53e105ee54ea40749a09fcbcd1e9432",
        "9fb629c4189551a2d022fa330f9573f3",
        "ec29112dd5afa0611ce80d1b7f02629c",
    ),
    "fashion_mnist": (  # Xiao, Rasul and Vollgraf
        "https://raw.githubusercontent.com/zalandoresearch/fashion-mnist/master/data/fashion/",
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "25c81989df183df01b3e8a0aad5dffbe",
        "bef4ecab320f06d8554ea6380940ec79",
        "bb300cfdad3c16e7a12a480ee83cd310",
    ),
}
NAMES = (*BUNDLED, *DOWNLOADS)


def read(name: str) -> dict[str, np.ndarray]:
    """The arrays of one of `NAMES`."""
    if name in DOWNLOADS:
        return idx.read_folder(_download(name))
    bunch = getattr(datasets, f"load_{name}")()
    return {"x_train": bunch.get("images", bunch.data), "y_train": bunch.target}


def _download(name: str) -> Path:
    address, *sums = DOWNLOADS[name]
    cache = pooch.create(
        path=pooch.os_cache("jreg"),
        env="JREG_DATA",
        base_url=address,
        registry={f"{name}/{file}": f"md5:{md5}" for file, md5 in zip(_FILES, sums, strict=True)},
        urls={f"{name}/{file}": address + file for file in _FILES},
    )
    for file, md5 in zip(cache.registry, sums, strict=True):
        # pooch would replace it, and it completes its own downloads before it renames them.
        if (path := cache.abspath / file).exists() and pooch.file_hash(path, "md5") != md5:
            raise FileExistsError(
                f"{path} is not the published file: to use it, give {path.parent} as the source; "
                "to download the published one, move it away"
            )
    try:
        for file in cache.registry:
            cache.fetch(file)
    except (OSError, ValueError) as error:
        raise OSError(
            f"could not download {name}; give a folder of its IDX files as the source, or digits, "
            f"which needs no download: {error}"
        ) from error
    return cache.abspath / name
