"""`jreg denoise`."""

from pathlib import Path
from typing import Annotated

import typer

import jreg
lazy from jreg import files, png


def denoise(
    image: Annotated[Path, typer.Argument(help="A grey or colour PNG file, of 8 or 16 bits.")],
    out: Annotated[Path, typer.Argument(help="The PNG file to write.")],
    sigma: Annotated[
        float | None,
        typer.Option(
            help="The noise's standard deviation, out of 255, or of 65535 for 16 bits. "
            "Default: estimated."
        ),
    ] = None,
) -> None:
    """Remove white noise from an image, with a dictionary learned from its own patches."""
    picture = png.read(image)
    if out.suffix.lower() != ".png":
        raise ValueError(f"{out} would be a PNG file: end its name in .png")
    if out.exists() and out.samefile(image):
        raise FileExistsError(f"{out} is the input: choose another file")
    level = jreg.sparse.noise_level(picture.colours) if sigma is None else sigma
    with files.replacing(out) as file:
        file.write(picture.with_colours(jreg.sparse.denoise(picture.colours, level)).encode())
    print(f"Wrote {out}, for noise of {'an estimated ' * (sigma is None)}σ = {level:.4g}")
