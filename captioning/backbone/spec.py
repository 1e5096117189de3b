"""The record of how features were made, and the papers' backbones."""

import dataclasses
from typing import ClassVar

from gridlstm.captioning.backbone.network import TOP, Stage
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.backbone.timm_network import with_tag
from gridlstm.captioning.pretrained.spec import HF, PretrainedSpec, split_name

PAPER_BACKBONES: dict[str, tuple[str, Stage]] = {
    "vgg16-pool5": ("vgg16.tv_in1k", 5),  # 7x7x512
    "vgg16-fc7": ("vgg16.tv_in1k", TOP),  # 1x1x4096
    "resnet152-res4": ("resnet152.tv_in1k", 3),  # 14x14x1024
    "resnet152-res5": ("resnet152.tv_in1k", 4),  # 7x7x2048
}
_LAST_STAGES = {"vgg16": 5, "resnet152": 4}


@dataclasses.dataclass(frozen=True)
class BackboneSpec(PretrainedSpec):
    """What it takes to get the same features again."""

    COPY: ClassVar[str] = "backbone"

    name: str
    preprocessing: Preprocessing
    stage: Stage = None
    weights_sha256: str | None = None  # of weights that DATA and its runs keep as a state_dict
    grid: int | None = None  # the side that the features are averaged down to
    revision: str | None = None
    sha256: str | None = None
    origin: str | None = None

    @property
    def uses_own_weights(self) -> bool:
        return self.weights_sha256 is None

    @property
    def paper_name(self) -> str | None:
        """The key in PAPER_BACKBONES with this architecture and stage, if there is one."""
        architecture = self.name.partition(".")[0]
        stage = _LAST_STAGES.get(architecture) if self.stage is None else self.stage
        for key, (name, its_stage) in PAPER_BACKBONES.items():
            if (name.partition(".")[0], its_stage) == (architecture, stage):
                return key
        return None

    def same_as(self, other: "BackboneSpec") -> bool:
        """Tells whether both give the same features, wherever their files are."""
        settings = [(s.preprocessing, s.stage, s.grid, s.weights_sha256) for s in (self, other)]
        if settings[0] != settings[1]:
            return False
        source, other_source = (split_name(spec.name)[0] for spec in (self, other))
        if self.sha256 and other.sha256:
            # Weights from timm's registry come without a configuration, which the name stands for.
            return self.sha256 == other.sha256 and bool(
                (source and other_source) or self._is_named_as(other)
            )
        if self.weights_sha256 and source == other_source == HF:
            return True
        if self.weights_sha256 and source and (self.sha256 or other.sha256):
            return False  # before format version 4, timm's hf-hub: and local-dir: ignored --weights
        return self._is_named_as(other)

    def _is_named_as(self, other: "BackboneSpec") -> bool:
        """An older folder may name a model without a tag."""
        mine, theirs = (spec.origin or spec.name for spec in (self, other))
        return mine == theirs or with_tag(mine) == with_tag(theirs)

    def __str__(self) -> str:
        stage = "" if self.stage is None else f", stage {self.stage}"
        digest = self.weights_sha256 or (self.folder and self.sha256)
        weights = f", weights {digest[:8]}" if digest else ""
        return self.label + stage + weights + (f", grid {self.grid}" if self.grid else "")


def same_features(first: BackboneSpec | None, second: BackboneSpec | None) -> bool:
    """None stands for a user's own features, of which nothing tells how they were made."""
    return first.same_as(second) if first and second else first is second
