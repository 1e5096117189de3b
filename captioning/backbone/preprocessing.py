"""Brings an image to a backbone's input, and maps boxes and attention back to the image."""

import dataclasses
import math

import numpy as np
from PIL import Image

from gridlstm.captioning.boxes import Box

MAX_SIDE = 4096
# A decoder's own reduction is coarse, so it stops at 1.5 times the size. Fingerprints need 256.
_DECODING_MARGIN, _MIN_DECODED_SIDE = 1.5, 256


def side_to_decode(input_side: int) -> int:
    """Returns the least side to decode a photograph at, for a network with this input."""
    return max(_MIN_DECODED_SIDE, math.ceil(_DECODING_MARGIN * input_side))


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    """Stretches to `resize`, crops the centre to `crop`, and normalizes. Sizes are height first."""

    resize: tuple[int, ...]
    crop: tuple[int, ...]
    interpolation: str
    mean: tuple[float, ...]
    std: tuple[float, ...]

    def __post_init__(self) -> None:
        sizes = list(zip(self.crop, self.resize, strict=True))
        if len(sizes) != 2 or not all(0 < crop <= resize for crop, resize in sizes):
            raise ValueError(f"a crop of {self.crop} does not fit in a resize to {self.resize}")
        if max(self.resize) > 2 * MAX_SIDE:  # `augment` enlarges it
            raise ValueError(f"a resize to {self.resize} is beyond any that `prepare` takes")
        if self.interpolation.upper() not in Image.Resampling.__members__:
            raise ValueError(f"there is no interpolation {self.interpolation!r}")

    def apply(self, image: Image.Image) -> np.ndarray:
        """Returns the network's input for an image: (height, width, 3), in float32."""
        return self._resize_and_crop(image, *self._centre_offset())

    def augment(self, image: Image.Image, random: np.random.Generator) -> tuple[np.ndarray, Box]:
        """Preprocesses with a random crop, and returns the crop's window too.

        Where `apply` cuts nothing away, the resize is 8/7 of the crop: 224 from 256.
        """
        preprocessing = self
        if self.resize == self.crop:
            preprocessing = dataclasses.replace(
                self, resize=tuple(side * 8 // 7 for side in self.crop)
            )
        top, left = random.integers(
            np.subtract(preprocessing.resize, preprocessing.crop), endpoint=True
        ).tolist()
        return preprocessing._resize_and_crop(image, top, left), preprocessing._window(top, left)

    @property
    def window(self) -> Box:
        """Returns the part of the image that `apply` keeps."""
        return self._window(*self._centre_offset())

    def box_to_image(self, box: Box) -> Box:
        """Converts a box from fractions of the input to fractions of the image."""
        left, top, right, bottom = self.window
        x0, x1 = (left + x * (right - left) for x in box[0::2])
        y0, y1 = (top + y * (bottom - top) for y in box[1::2])
        return x0, y0, x1, y1

    def map_to_image(
        self, values: np.ndarray, size: tuple[int, int], interpolation: str = "bilinear"
    ) -> np.ndarray:
        """Spreads a map (R,S) over an image's height and width, with zeros outside the crop."""
        height, width = size
        left, top, right, bottom = (np.array(self.window) * (width, height, width, height)).tolist()
        x0, y0, x1, y1 = math.floor(left), math.floor(top), math.ceil(right), math.ceil(bottom)
        spread = np.zeros(size, np.float32)
        enlarged = Image.fromarray(np.asarray(values, np.float32)).resize(
            (x1 - x0, y1 - y0), Image.Resampling[interpolation.upper()]
        )
        spread[y0:y1, x0:x1] = np.asarray(enlarged)
        return spread

    def _centre_offset(self) -> tuple[int, int]:
        return (self.resize[0] - self.crop[0]) // 2, (self.resize[1] - self.crop[1]) // 2

    def _window(self, top: int, left: int) -> Box:
        height, width = self.resize
        bottom, right = top + self.crop[0], left + self.crop[1]
        return left / width, top / height, right / width, bottom / height

    def _resize_and_crop(self, image: Image.Image, top: int, left: int) -> np.ndarray:
        (height, width), (crop_height, crop_width) = self.resize, self.crop
        resized = image.resize((width, height), Image.Resampling[self.interpolation.upper()])
        pixels = np.asarray(resized, np.float32)[top : top + crop_height, left : left + crop_width]
        return (pixels / 255 - np.array(self.mean, np.float32)) / np.array(self.std, np.float32)
