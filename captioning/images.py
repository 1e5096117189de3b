"""Finds and decodes images, and brings them to a backbone's size."""

import dataclasses
import math
import os
import unicodedata
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from gridlstm.captioning.errors import UserError

ImageSource = str | os.PathLike[str] | Image.Image
Box = tuple[float, float, float, float]  # x0, y0, x1, y1, as fractions of a width and a height

MOST_PIXELS = 170_000_000  # just under where Pillow refuses a file
SUFFIXES = {".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff"}
_ORIENTATION = "gridlstm.orientation"  # in a loaded image's `info`: the EXIF turn that was undone


def name_key(name: str) -> str:
    """The same for the spellings of a path that Windows or macOS take for one file."""
    return unicodedata.normalize("NFC", name.strip().replace("\\", "/").casefold())


def find_images(paths: Iterable[Path]) -> list[Path]:
    """Files as they are, and the images anywhere under a folder, by name."""
    found = []
    for path in paths:
        if not path.exists():
            raise UserError(f"there is no file or folder {path}")
        if not path.is_dir():
            found.append(path)
            continue
        inside = [
            file
            for file in sorted(path.rglob("*"))
            if file.suffix.lower() in SUFFIXES and not file.name.startswith(".") and file.is_file()
        ]
        if not inside:
            raise UserError(f"{path} holds no images ({', '.join(sorted(SUFFIXES))})")
        found += inside
    return found


def load_image(source: ImageSource) -> Image.Image:
    """Upright and in RGB, with white behind what is transparent."""
    if not isinstance(source, str | os.PathLike | Image.Image):
        raise TypeError(f"an image must be a path or a PIL image; got {type(source).__name__}")
    try:
        if isinstance(source, Image.Image):
            return _to_rgb(source)
        with Image.open(source) as opened:
            return _to_rgb(opened)
    except Image.UnidentifiedImageError as error:
        raise UserError(f"{source} is not an image of a known format") from error
    except Exception as error:  # on a damaged file, Pillow's decoders raise nearly every kind
        raise UserError(
            f"cannot read {source}: {getattr(error, 'strerror', None) or error}"
        ) from error


def _to_rgb(image: Image.Image) -> Image.Image:
    if not 0 < image.width * image.height <= MOST_PIXELS:  # known from the header alone
        raise ValueError(
            f"it has {image.width}x{image.height} pixels, and the limit is {MOST_PIXELS:,}"
        )
    orientation = image.info.get(_ORIENTATION) or image.getexif().get(ExifTags.Base.Orientation)
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _to_eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info[_ORIENTATION] = orientation
    return image


def _to_eight_bits(image: Image.Image) -> Image.Image:
    """Grey of 16 bits, or floating from 0 to 1, which Pillow would clip and not scale."""
    values = np.nan_to_num(np.asarray(image))
    if image.mode != "F":
        values = values.clip(0, 65535) >> 8
    elif values.max() <= 1:
        values = values * 255
    return Image.fromarray(values.clip(0, 255).astype(np.uint8))


def stored_size(image: Image.Image) -> tuple[int, int]:
    """Height and width of a loaded image as its file has it, before it was put upright."""
    turned = image.info.get(_ORIENTATION) in (5, 6, 7, 8)
    return (image.width, image.height) if turned else (image.height, image.width)


def upright_box(box: Box, image: Image.Image) -> Box:
    """Turns a box in fractions of the stored image as `load_image` turned the image."""
    orientation = image.info.get(_ORIENTATION)
    x0, y0, x1, y1 = box
    if orientation in (5, 6, 7, 8):
        x0, y0, x1, y1 = y0, x0, y1, x1
    if orientation in (2, 3, 6, 7):
        x0, x1 = 1 - x1, 1 - x0
    if orientation in (3, 4, 7, 8):
        y0, y1 = 1 - y1, 1 - y0
    return x0, y0, x1, y1


def box_within(box: Box, window: Box) -> Box | None:
    """The part of a box inside a window, in fractions of the window; None if there is none."""
    left, top, right, bottom = window
    x0, x1 = (min(max((x - left) / (right - left), 0.0), 1.0) for x in box[0::2])
    y0, y1 = (min(max((y - top) / (bottom - top), 0.0), 1.0) for y in box[1::2])
    return (x0, y0, x1, y1) if x0 < x1 and y0 < y1 else None


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Stretch to `resize`, cut `crop` from the centre, and normalize. Sizes are height, width."""

    resize: tuple[int, ...]
    crop: tuple[int, ...]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = list(zip(self.crop, self.resize, strict=True))
        if len(sizes) != 2 or not all(0 < crop <= resize for crop, resize in sizes):
            raise ValueError(f"a crop of {self.crop} does not fit in a resize to {self.resize}")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(f"there is no interpolation {self.interpolation!r}")

    def apply(self, image: Image.Image) -> np.ndarray:
        """(height, width, 3), in float32."""
        return self._cut(image, *self._centre())

    def augment(self, image: Image.Image, random: np.random.Generator) -> tuple[np.ndarray, Box]:
        """As `apply`, but cut at random, with the window that was cut.

        Where `apply` cuts nothing away, the resize is 8/7 of the crop: 224 from 256.
        """
        steps = self
        if self.resize == self.crop:
            steps = dataclasses.replace(self, resize=tuple(side * 8 // 7 for side in self.crop))
        top, left = random.integers(np.subtract(steps.resize, steps.crop), endpoint=True).tolist()
        return steps._cut(image, top, left), steps._window(top, left)

    @property
    def window(self) -> Box:
        """The part of the image that `apply` keeps."""
        return self._window(*self._centre())

    def box_to_input(self, box: Box) -> Box | None:
        """From fractions of the image to fractions of the input; None if the crop loses it."""
        return box_within(box, self.window)

    def box_to_image(self, box: Box) -> Box:
        """From fractions of the input to fractions of the image."""
        left, top, right, bottom = self.window
        x0, x1 = (left + x * (right - left) for x in box[0::2])
        y0, y1 = (top + y * (bottom - top) for y in box[1::2])
        return x0, y0, x1, y1

    def map_to_image(
        self, values: np.ndarray, size: tuple[int, int], interpolation: str = "bilinear"
    ) -> np.ndarray:
        """A value for each cell (R,S), over an image's height and width; zero outside the crop."""
        height, width = size
        left, top, right, bottom = (np.array(self.window) * (width, height, width, height)).tolist()
        x0, y0, x1, y1 = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
        spread = np.zeros(size, np.float32)
        enlarged = Image.fromarray(np.asarray(values, np.float32)).resize(
            (x1 - x0, y1 - y0), Image.Resampling[interpolation.upper()]
        )
        spread[y0:y1, x0:x1] = np.asarray(enlarged)
        return spread

    def _centre(self) -> tuple[int, int]:
        return (self.resize[0] - self.crop[0]) // 2, (self.resize[1] - self.crop[1]) // 2

    def _window(self, top: int, left: int) -> Box:
        height, width = self.resize
        bottom, right = top + self.crop[0], left + self.crop[1]
        return left / width, top / height, right / width, bottom / height

    def _cut(self, image: Image.Image, top: int, left: int) -> np.ndarray:
        (height, width), (crop_height, crop_width) = self.resize, self.crop
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.asarray(resized, np.float32)[top : top + crop_height, left : left + crop_width]
        return (pixels / 255 - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
