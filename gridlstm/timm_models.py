"""Defines an image classifier built from GridLSTM2d, and registers it with timm on import."""

from collections.abc import Sequence
from typing import Any

import torch
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from timm.layers import DropPath, LayerNorm2d, Mlp, NormMlpClassifierHead
from timm.models import (
    build_model_with_cfg,
    checkpoint_seq,
    generate_default_cfgs,
    register_model,
)
from torch import Tensor, nn

from gridlstm.modules import GridLSTM2d

__all__ = ["GridLSTMNet", "gridlstm_nano"]


class _Block(nn.Module):
    """Runs a transformer block on (B,C,R,S), with a Grid LSTM in place of attention."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.norm1, self.mixer = LayerNorm2d(width), GridLSTM2d(width, width)
        self.norm2, self.mlp = nn.LayerNorm(width), Mlp(width, 3 * width)
        self.drop_path = DropPath(drop_path)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.drop_path(self.mixer(self.norm1(x)))
        return x + self.drop_path(self.mlp(self.norm2(x.permute(0, 2, 3, 1))).permute(0, 3, 1, 2))


class GridLSTMNet(nn.Module):
    """A classifier for images of any size. Its stages work at 1/8, 1/16, ... of the image's side.

    Args:
        widths: each stage's channels.
        depths: each stage's number of blocks.
        in_chans, num_classes, global_pool, drop_rate, drop_path_rate: as in timm's models.

    Shape:
        x is (B,in_chans,R,S), and the result (B,num_classes).

    Example:
        >>> import torch
        >>> from gridlstm.timm_models import GridLSTMNet
        >>> GridLSTMNet((32, 64), (1, 1), num_classes=10)(torch.randn(2, 3, 32, 48)).shape
        torch.Size([2, 10])
    """

    def __init__(
        self,
        widths: Sequence[int],
        depths: Sequence[int],
        in_chans: int = 3,
        num_classes: int = 1000,
        global_pool: str = "avg",
        drop_rate: float = 0.0,
        drop_path_rate: float = 0.0,
    ) -> None:
        super().__init__()
        self.in_chans, self.num_classes = in_chans, num_classes
        self.num_features = self.head_hidden_size = widths[-1]
        self.grad_checkpointing = False
        self.stem = nn.Conv2d(in_chans, widths[0] // 2, 4, 4)
        self.stages, self.feature_info = nn.Sequential(), []
        rates = iter(drop_path_rate * i / max(sum(depths) - 1, 1) for i in range(sum(depths)))
        in_channels = self.stem.out_channels
        for stage, (width, depth) in enumerate(zip(widths, depths, strict=True)):
            down = nn.Sequential(LayerNorm2d(in_channels), nn.Conv2d(in_channels, width, 3, 2, 1))
            blocks = (_Block(width, next(rates)) for _ in range(depth))
            self.stages.append(nn.Sequential(down, *blocks))
            info = {"num_chs": width, "reduction": 8 * 2**stage, "module": f"stages.{stage}"}
            self.feature_info.append(info)
            in_channels = width
        self.head = NormMlpClassifierHead(in_channels, num_classes, None, global_pool, drop_rate)

    def group_matcher(self, coarse: bool = False) -> dict[str, str]:
        """Groups the parameters for layer-wise decay of the learning rate."""
        return {"stem": r"^stem", "blocks": r"^stages\.(\d+)" + ("" if coarse else r"\.(\d+)")}

    def no_weight_decay(self) -> set[str]:
        """Names the gates' biases, which have three axes, and so would pass for weights."""
        return {name for name, _ in self.named_parameters() if name.endswith("mixer.bias")}

    def set_grad_checkpointing(self, enable: bool = True) -> None:
        """Keeps only each block's input for backward."""
        self.grad_checkpointing = enable

    def get_classifier(self) -> nn.Module:
        """Returns the last linear layer."""
        return self.head.fc

    def reset_classifier(self, num_classes: int, global_pool: str | None = None) -> None:
        """Replaces the last linear layer, or removes it if `num_classes` is 0."""
        self.num_classes = num_classes
        self.head.reset(num_classes, global_pool)

    def forward_features(self, x: Tensor) -> Tensor:
        """Computes the last stage's feature map."""
        x = self.stem(x.contiguous(memory_format=torch.channels_last))
        if self.grad_checkpointing:
            return checkpoint_seq(self.stages, x, flatten=True)
        return self.stages(x)

    def forward_head(self, x: Tensor, pre_logits: bool = False) -> Tensor:
        """Computes the logits of a feature map, or with `pre_logits` its pooled features."""
        return self.head(x, pre_logits=pre_logits)

    def forward(self, x: Tensor) -> Tensor:
        """Computes the logits of a batch of images."""
        return self.forward_head(self.forward_features(x))


_DEFAULT_CFG = {
    "input_size": (3, 224, 224),
    "pool_size": (7, 7),
    "num_classes": 1000,
    "mean": IMAGENET_DEFAULT_MEAN,
    "std": IMAGENET_DEFAULT_STD,
    "first_conv": "stem",
    "classifier": "head.fc",
}
# timm looks for this name.
default_cfgs = generate_default_cfgs({"gridlstm_nano": _DEFAULT_CFG})


@register_model
def gridlstm_nano(pretrained: bool = False, **options: Any) -> nn.Module:
    """Builds a GridLSTMNet with stages of 64, 128 and 256 channels, and 8 blocks.

    Args:
        pretrained: must be False, since there are no published weights.
        **options: for `GridLSTMNet`, or for timm, such as `features_only`.

    Example:
        >>> import timm, gridlstm.timm_models
        >>> timm.create_model("gridlstm_nano").num_features
        256
    """
    options = {"widths": (64, 128, 256), "depths": (2, 4, 2)} | options
    features = {"out_indices": tuple(range(len(options["widths"]))), "flatten_sequential": True}
    return build_model_with_cfg(
        GridLSTMNet, "gridlstm_nano", pretrained, feature_cfg=features, **options
    )
