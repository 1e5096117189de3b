"""Reads a caller's images ahead of the search for their captions."""

import contextlib
import itertools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from PIL import Image

from gridlstm.captioning.data.feature_files import FeatureSource
from gridlstm.captioning.data.images import ImageSource, load_image
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.inference.inputs import Encoder, View
from gridlstm.captioning.inference.search import Search
from gridlstm.captioning.inference.words import Explanation
from gridlstm.captioning.prefetch import prefetch

Source = ImageSource | FeatureSource


def search_images(
    search: Search, images: Sequence[Source]
) -> Iterator[list[Explanation] | UserError]:
    """Yields each image's ranked captions, or its UserError. Threads read one batch ahead."""
    encoders, size = search.encoders, search.batch_size
    sides = [encoder.decoded_side() for encoder in encoders]
    side = None if None in sides else max(filter(None, sides))
    one_at_a_time = threading.Lock()  # a PIL image may come twice, and still have its file to read

    def views_of(image: Any) -> dict[Encoder, View] | UserError:
        try:
            if encoders[0].run.backbone is None:
                return {encoder: encoder.features_view(image) for encoder in encoders}
            with one_at_a_time if isinstance(image, Image.Image) else contextlib.nullcontext():
                photograph = load_image(image, side)
        except UserError as error:
            return error
        return {encoder: encoder.view(photograph, image) for encoder in encoders}

    with contextlib.closing(prefetch(views_of, images, torch.get_num_threads(), size)) as results:
        while loaded := list(itertools.islice(results, size)):
            rankings: list[list[Explanation]] = []
            if views := [item for item in loaded if not isinstance(item, UserError)]:
                batch = {
                    encoder: encoder.from_views([view[encoder] for view in views])
                    for encoder in encoders
                }
                rankings = search.ranked(batch)
            yield from (item if isinstance(item, UserError) else rankings.pop(0) for item in loaded)
