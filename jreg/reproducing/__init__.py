"""What a study is written with: its images, and the write-up that it returns."""

from jreg.reproducing.images import Images, errors, read_images, row_errors
from jreg.reproducing.writeup import Writeup

__all__ = ["Images", "Writeup", "errors", "read_images", "row_errors"]
