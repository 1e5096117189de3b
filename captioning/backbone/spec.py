"""Records how features were made, and names the papers' backbones."""

import dataclasses
from pathlib import Path
from typing import ClassVar

from gridlstm.captioning.backbone.network import TOP, Stage
from gridlstm.captioning.backbone.preprocessing import Preprocessing
from gridlstm.captioning.backbone.timm_network import with_tag
from gridlstm.captioning.files import Positive
from gridlstm.captioning.pretrained.precision import Precision
from gridlstm.captioning.pretrained.spec import HF, HF_HUB, LOCAL_DIR, PretrainedSpec, split_name

PAPER_BACKBONES: dict[str, tuple[str, Stage]] = {
    "vgg16-pool5": ("vgg16.tv_in1k", 5),  # 7x7x512
    "vgg16-fc7": ("vgg16.tv_in1k", TOP),  # 1x1x4096
    "resnet152-res4": ("resnet152.tv_in1k", 3),  # 14x14x1024
    "resnet152-res5": ("resnet152.tv_in1k", 4),  # 7x7x2048
}
_LAST_STAGES = {"vgg16": 5, "resnet152": 4}


@dataclasses.dataclass(frozen=True)
class BackboneSpec(PretrainedSpec):
    """Records what it takes to get the same features again."""

    BUNDLED_FOLDER: ClassVar[str] = "backbone"

    name: str
    preprocessing: Preprocessing
    stage: Stage = None
    weights_sha256: str | None = None  # of weights that DATA and its runs keep as a state_dict
    grid: int | None = None  # the side that the features are averaged down to
    revision: str | None = None
    sha256: str | None = None
    origin: str | None = None
    precision: Precision = "float32"
    decoded_side: Positive | None = None  # a large JPEG is decoded at no less; None for whole

    @property
    def uses_own_weights(self) -> bool:
        return self.weights_sha256 is None

    @property
    def paper_name(self) -> str | None:
        """Finds the key in PAPER_BACKBONES with this architecture and stage, if there is one."""
        architecture = self.name.partition(".")[0]
        stage = _LAST_STAGES.get(architecture) if self.stage is None else self.stage
        for key, (name, paper_stage) in PAPER_BACKBONES.items():
            if (name.partition(".")[0], paper_stage) == (architecture, stage):
                return key
        return None

    def same_as(self, other: "BackboneSpec") -> bool:
        """Tells whether both give the same features, wherever their files are.

        `precision` and `decoded_side` do not count: a run scores the same on either's features.
        """
        if len({(spec.preprocessing, spec.stage, spec.grid) for spec in (self, other)}) > 1:
            return False
        sources = {split_name(spec.name)[0] for spec in (self, other)}
        if self.sha256 and other.sha256:
            # A model of timm's registry has no file of configuration: its name stands for that.
            return self.sha256 == other.sha256 and ("" not in sources or self._has_same_name(other))
        if self.weights_sha256 != other.weights_sha256:
            return False
        if self.weights_sha256 and sources == {HF}:
            return True
        return (
            self._has_same_name(other) and self.weights_were_ignored == other.weights_were_ignored
        )

    @property
    def weights_were_ignored(self) -> bool:
        """Tells whether `--weights` was ignored, as for hf-hub: and local-dir: before version 4."""
        is_affected = split_name(self.name)[0] in (HF_HUB, LOCAL_DIR)
        return is_affected and bool(self.weights_sha256) and not self.sha256

    def _has_same_name(self, other: "BackboneSpec") -> bool:
        return self.given_name == other.given_name or self._full_name() == other._full_name()

    def _full_name(self) -> tuple[str, str]:
        """Completes a name, which an older folder may hold without a tag or as a relative path."""
        source, location = split_name(self.given_name)
        if source == LOCAL_DIR:
            return source, str(Path(location).resolve())
        return source, location.partition("@")[0] if source else with_tag(location)

    def __str__(self) -> str:
        stage = "" if self.stage is None else f", stage {self.stage}"
        digest = self.sha256 if self.folder and self.sha256 else self.weights_sha256
        weights = f", weights {digest[:8]}" if digest else ""
        if self.weights_were_ignored:
            weights = ", with its own weights, as an earlier release ignored --weights"
        return self.label + stage + weights + (f", grid {self.grid}" if self.grid else "")


def same_features(first: BackboneSpec | None, second: BackboneSpec | None) -> bool:
    """Tells whether two specs give the same features. None stands for a user's own features."""
    return first.same_as(second) if first and second else first is second
