"""Turns images into grids of features, and records how."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gridlstm._diagnostics import is_out_of_memory
from gridlstm.captioning.backbone.hugging_face import TransformersNetwork
from gridlstm.captioning.backbone.network import PIXELS, GridNetwork, PixelNetwork, Stage
from gridlstm.captioning.backbone.preprocessing import MAX_SIDE, side_to_decode
from gridlstm.captioning.backbone.spec import PAPER_BACKBONES, BackboneSpec
from gridlstm.captioning.backbone.timm_network import TimmNetwork, registry_files, with_tag
from gridlstm.captioning.errors import UserError, short_message
from gridlstm.captioning.identity import sha256_of_file, sha256_of_model, sha256_of_tensors
from gridlstm.captioning.pretrained.model_files import ModelFiles
from gridlstm.captioning.pretrained.precision import (
    choose_precision,
    computing_in,
    usable_precision,
)
from gridlstm.captioning.pretrained.spec import HF, find_model, split_name
from gridlstm.captioning.pretrained.state_dicts import read_state_dict

DEFAULT_BACKBONE = "resnet50.a1_in1k"
# A CPU is fastest while a batch's activations stay in its cache. In bfloat16 each pass also
# converts the weights, which takes more images to pay for.
_CPU_BATCH_SIZES = {"float32": 4, "bfloat16": 16}
_GPU_BATCH_SIZE = 64


@dataclasses.dataclass(frozen=True)
class BackboneOptions:
    """Overrides a named model's stage, weights, input size, grid and precision."""

    stage: Stage = None
    weights: Path | None = None
    size: int | None = None  # the side of the input
    resize: int | None = None  # the side before the crop; by default nothing is cropped
    grid: int | None = None
    precision: str | None = None  # "float32" or "bfloat16"; by default "auto"


class Backbone:
    """Turns preprocessed images into grids of features, with a pretrained vision network.

    Call it with a list of images, each from `spec.preprocessing.apply(pil_image)`. It returns
    float16 features (B,R,S,C), without gradients. The network that made the features of a `Data` is
    `Backbone(data.backbone, device, state=data.backbone_state())`.

    Args:
        spec: a stored record of a network, such as `Data.backbone` or `Run.backbone`, or a name
            that `prepare_data` takes as `backbone`.
        device: the device to run on.
        state: a `state_dict` of `module`, such as `Data.backbone_state()`, to use with a stored
            record. It is required if the data holds a copy of the weights. None loads the network's
            own weights, which may download them.
        options: for a network that is given by name, another stage, file of weights, input size,
            grid or precision. None keeps the network's defaults.

    Attributes:
        module: the network itself. It maps the result of `batch` to features, with gradients.
        spec: the record from which the same network can be built again.
        batch_size: the number of images that suits one call on this device.

    Example:
        >>> from PIL import Image
        >>> backbone = Backbone("pixels", torch.device("cpu"))
        >>> pixels = backbone.spec.preprocessing.apply(Image.new("RGB", (640, 480)))
        >>> backbone([pixels]).shape
        torch.Size([1, 4, 4, 432])
    """

    def __init__(
        self,
        spec: BackboneSpec | str,
        device: torch.device,
        *,
        state: Mapping[str, Tensor] | None = None,
        options: BackboneOptions | None = None,
    ) -> None:
        if isinstance(spec, str):
            self.module, self.spec = _build_from_name(spec, options or BackboneOptions(), device)
        else:
            self.module, self.spec = _build_from_spec(spec, state), spec
        self.module.pooled = self.spec.grid
        self.module.eval().to(device)
        self._device, self._precision = device, usable_precision(self.spec.precision, device)
        is_cpu = device.type == "cpu"
        self.batch_size = _CPU_BATCH_SIZES[self._precision] if is_cpu else _GPU_BATCH_SIZE

    def batch(self, images: Sequence[np.ndarray]) -> Tensor:
        """Stacks preprocessed images into the input of `module`.

        Args:
            images: arrays (height,width,3), from `spec.preprocessing.apply`.

        Returns:
            A tensor (B,3,height,width) on the backbone's device.
        """
        return torch.from_numpy(np.stack(images)).to(self._device).permute(0, 3, 1, 2)

    @torch.no_grad()
    def __call__(self, images: Sequence[np.ndarray]) -> Tensor:
        """Computes features (B,R,S,C) of preprocessed images, rounded to float16 as in DATA."""
        with computing_in(self._precision, self._device):
            features = self.module(self.batch(images)).half().contiguous()
        if not features.isfinite().all():
            raise UserError(f"the features of {self.spec.label!r} do not fit in half precision")
        return features

    def feature_shape(self) -> tuple[int, ...]:
        """Finds the features' shape (R,S,C), by running a blank image."""
        with _reporting_input_errors(self.spec):
            return tuple(self([np.zeros((*self.spec.preprocessing.crop, 3), np.float32)]).shape[1:])


@contextlib.contextmanager
def _reporting_input_errors(spec: BackboneSpec) -> Iterator[None]:
    """Turns a network's failure on its input into a UserError that suggests other options."""
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # timm asserts its input sizes, and transformers raises any kind
        if is_out_of_memory(error):
            raise
        height, width = spec.preprocessing.crop
        raise UserError(
            f"{spec} cannot take images of {height}x{width}: {short_message(error)}. Try "
            "another --size, --stage or --backbone"
        ) from error


def _build_from_name(
    name: str, options: BackboneOptions, device: torch.device
) -> tuple[GridNetwork, BackboneSpec]:
    """Builds the network that a user names, and the spec that records it."""
    if max(options.size or 0, options.resize or 0) > MAX_SIDE:
        raise UserError(f"--size and --resize can be at most {MAX_SIDE}")
    stage, precision = options.stage, choose_precision(options.precision or "auto", device)
    if name in PAPER_BACKBONES:
        if stage is not None:
            raise UserError(
                f"{name} names a stage already. Use --stage with {PAPER_BACKBONES[name][0]}"
            )
        name, stage = PAPER_BACKBONES[name]
    name, files = _find_files(name)
    if files:
        files.accepts_pickles = True
    network = _build_network(name, stage, options.size, files, options.weights or True)
    crop = (options.size,) * 2 if options.size else network.preprocessing.crop
    resize = (options.resize,) * 2 if options.resize else crop
    if resize[0] < max(crop):
        raise UserError(f"--resize must be at least the input's size, {max(crop)}; got {resize[0]}")
    preprocessing = dataclasses.replace(network.preprocessing, resize=resize, crop=crop)
    spec = BackboneSpec(
        with_tag(name),
        preprocessing,
        stage,
        grid=options.grid,
        precision="float32" if name == PIXELS else precision,
        decoded_side=side_to_decode(max(resize)),
    )
    with _reporting_input_errors(spec), torch.no_grad():
        network.eval().check(torch.zeros(1, 3, *crop))
    return network, _with_digests(spec, network, files, options.weights)


def _find_files(name: str, revision: str | None = None) -> tuple[str, ModelFiles | None]:
    """Returns the name to store, and the model's files unless timm is to download them."""
    if source := split_name(name)[0]:
        files = find_model(name, revision)
        return f"{source}{files}", files
    name, _, commit = name.partition("@")
    return name, registry_files(name, revision or commit) if revision or commit else None


def _with_digests(
    spec: BackboneSpec, network: GridNetwork, files: ModelFiles | None, weights: Path | None
) -> BackboneSpec:
    """Adds the commit and the digests that tell this model from any other of its name."""
    if weights:
        digest = sha256_of_model(files.configs if files else {}, read_state_dict(weights))
        revision = files.revision if files else None
        return dataclasses.replace(
            spec, weights_sha256=sha256_of_file(weights), revision=revision, sha256=digest
        )
    if files is None:
        files = None if spec.name == PIXELS else registry_files(spec.name)
        if not (files and files.is_downloaded()):
            return spec
    if files.is_pickled or (spec.folder and spec.name.startswith(HF)):
        spec = dataclasses.replace(spec, weights_sha256=sha256_of_tensors(network.state_dict()))
    return dataclasses.replace(spec, revision=files.revision, sha256=files.sha256())


def _build_network(
    name: str, stage: Stage, size: int | None, files: ModelFiles | None, weights: Path | bool
) -> GridNetwork:
    """Builds a network. `weights` is a file, or whether to load the model's own."""
    if name == PIXELS:
        if stage is not None or isinstance(weights, Path):
            raise UserError(f"the backbone {PIXELS!r} has neither stages nor weights")
        return PixelNetwork()
    if files and name.startswith(HF):
        if isinstance(weights, Path):
            raise UserError(f"--weights is for timm's models. Give your own as {HF}FOLDER")
        return TransformersNetwork(name, stage, files, weights)
    return TimmNetwork(name, stage, size, files, weights)


def _build_from_spec(spec: BackboneSpec, state: Mapping[str, Tensor] | None) -> GridNetwork:
    """Builds the network that a stored spec records, with the weights in `state` if given."""
    if state is None and spec.weights_sha256:
        raise UserError(f"the backbone {spec.label} had weights from a file, and they are missing")
    name, files = _find_files(spec.name, spec.revision)
    if files and state is None:
        spec.check(files)
    network = _build_network(name, spec.stage, spec.preprocessing.crop[1], files, state is None)
    if state is not None:
        try:
            network.restore(state)
        except RuntimeError as error:
            raise UserError(
                f"the stored weights do not fit {spec}: {short_message(error)}"
            ) from error
    return network
