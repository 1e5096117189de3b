"""Finds regions with an object detector from Hugging Face. Each text is the name of a class."""

import threading
from typing import Any

import torch
from PIL import Image
from torch import nn

from gridlstm.captioning.backbone.preprocessing import side_to_decode
from gridlstm.captioning.data.regions.region import DETECT, Region, RegionSource, RegionSpec
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.files import StrPath
from gridlstm.captioning.pretrained.hugging_face import load_pretrained
from gridlstm.captioning.pretrained.precision import computing_in, usable_precision
from gridlstm.captioning.pretrained.spec import find_model

DEFAULT_DETECTOR = "facebook/detr-resnet-50"
# The paper keeps DenseCap's logits above 1.0, which is this probability.
DEFAULT_PROBABILITY = 0.73
# On 224x224 photographs, DETR at 448 finds about what it does at 800, in under a third of the time.
_MAX_ENLARGEMENT = 2
_MIN_SIDE, _MAX_ASPECT = 16, 8
_MIN_SIZE, _MAX_SIZE = 32, 4096


class Detector(RegionSource):
    """Runs an object detector on each image."""

    def __init__(
        self,
        spec: RegionSpec,
        threshold: float | None,
        device: torch.device,
        size: int | None = None,
    ) -> None:
        """Loads the network that `spec` names, to run with this threshold and input size."""
        threshold = DEFAULT_PROBABILITY if threshold is None else threshold
        if not 0 <= threshold < 1:
            raise UserError(
                f"a detector's --region-threshold is a probability below 1; got {threshold}"
            )
        if size is not None and not _MIN_SIZE <= size <= _MAX_SIZE:
            raise UserError(f"--detector-size must be from {_MIN_SIZE} to {_MAX_SIZE}; got {size}")
        spec.check(files := find_model(spec.name, spec.revision, with_classes=True))
        self._processor, self._model, missing = load_pretrained(
            files, "MODEL_FOR_OBJECT_DETECTION_MAPPING", "detector"
        )
        if missing:
            raise UserError(f"{files} is no trained detector: it lacks {missing[0]}")
        digest = spec.sha256 or files.sha256()
        self.spec = RegionSpec(
            DETECT, str(files), threshold, size, files.revision, digest, precision=spec.precision
        )
        default_size = dict(self._processor.size)
        own_side = default_size.get("shortest_edge") or max(filter(None, default_size.values()))
        self.decoded_side = side_to_decode(size or own_side)
        self._device, self._precision = device, usable_precision(spec.precision, device)
        self._model.eval().to(device)
        if self._precision == "bfloat16":  # or autocast would convert the weights for each image
            for layer in self._model.modules():
                if isinstance(layer, nn.Linear | nn.Conv2d):
                    layer.bfloat16()
        # `prepare` calls from its workers, and one call fills the cores.
        self._lock = threading.Lock()

    @torch.no_grad()
    def find(self, image: Image.Image, file: StrPath | None) -> list[Region]:
        # A sliver would be scaled to nothing. Stretching it moves no box, as they are fractions.
        minimum = max(_MIN_SIDE, max(image.size) // _MAX_ASPECT)
        image = image.resize((max(image.width, minimum), max(image.height, minimum)))
        # One at a time: padding to a batch's size would make results depend on the neighbours.
        inputs = self._processor(images=image, return_tensors="pt", **self._size_options(image))
        with self._lock, computing_in(self._precision, self._device):
            outputs = self._model(**inputs.to(self._device))
        outputs.logits, outputs.pred_boxes = outputs.logits.float(), outputs.pred_boxes.float()
        (detections,) = self._processor.post_process_object_detection(outputs, self.spec.threshold)
        names = self._model.config.id2label
        columns = (detections[key].tolist() for key in ("labels", "boxes", "scores"))
        regions = [
            Region(names[label].replace("_", " "), tuple(box), score)
            for label, box, score in zip(*columns, strict=True)
            if names[label] != "N/A"  # the gaps in COCO's numbering
        ]
        return sorted(regions, key=lambda region: -(region.score or 0))

    def _size_options(self, image: Image.Image) -> dict[str, Any]:
        """Chooses the detector's input size, as keywords for its processor.

        Enlarging a small photograph to the detector's usual size costs much and adds little.
        """
        default_size = dict(self._processor.size)
        if side := self.spec.size:
            if not default_size.get("shortest_edge"):
                return {"size": {"height": side, "width": side}}
            return {"size": {"shortest_edge": side, "longest_edge": side * _MAX_ASPECT}}
        maximum = _MAX_ENLARGEMENT * min(image.size)
        if default_size.get("longest_edge") and maximum < (default_size.get("shortest_edge") or 0):
            return {
                "size": {"shortest_edge": maximum, "longest_edge": default_size["longest_edge"]}
            }
        return {}
