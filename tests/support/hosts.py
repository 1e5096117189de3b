"""Small models of timm, torchvision and transformers, to insert blocks into."""

import timm
import torch
import torchvision
import transformers as hf
from torch.utils._pytree import tree_leaves

from gridlstm import insert_blocks
from support.layers import trained

SIZE = (64, 96)
TINY = {"hidden_size": 12, "num_hidden_layers": 2, "num_attention_heads": 2}


def vit(**options):
    return timm.create_model(
        "test_vit", depth=2, dynamic_img_size=True, global_pool="avg", **options
    )


def resnet():
    return timm.create_model("test_resnet")


def densenet():
    return torchvision.models.DenseNet(4, (2, 2), 8)


def swin():
    sizes = {"embed_dim": 10, "depths": (1, 1), "num_heads": (1, 1), "window_size": 4}
    return timm.create_model("swin_tiny_patch4_window7_224", img_size=SIZE, **sizes)


def eva():
    sizes = {"embed_dim": 24, "depth": 2, "patch_size": 16}
    return timm.create_model("eva02_tiny_patch14_224", img_size=SIZE, **sizes)


def torchvision_swin():
    return torchvision.models.SwinTransformer([4, 4], 10, [1, 1], [1, 1], [4, 4])


def torchvision_vit():
    return torchvision.models.VisionTransformer(64, 16, 2, 2, 12, 12)


def hf_dinov2():
    return hf.Dinov2WithRegistersModel(hf.Dinov2WithRegistersConfig(patch_size=16, **TINY))


def hf_swin():
    sizes = {"embed_dim": 10, "depths": [1, 1], "num_heads": [1, 1], "window_size": 4}
    return hf.SwinModel(hf.SwinConfig(**sizes))


def hf_convnext():
    return hf.ConvNextModel(hf.ConvNextConfig(num_stages=2, hidden_sizes=[6, 10], depths=[1, 1]))


def hf_vit():
    config = hf.ViTConfig(image_size=64, patch_size=16, intermediate_size=16, **TINY)
    return hf.ViTForImageClassification(config)


def hf_layer(model, index):
    """Its name, which differs between versions of transformers."""
    names = [name for name, m in model.named_modules() if type(m).__name__.endswith("Layer")]
    return names[index]


def features(model, images):
    out = model(images)
    return tree_leaves(out.to_tuple() if hasattr(out, "to_tuple") else out)[0]


def images(size=SIZE):
    return torch.randn(2, 3, *size)


def insert_trained_blocks(model, after, example):
    """Returns the model, in eval mode. Its blocks are no longer the identity."""
    for block in insert_blocks(model.eval(), after, example, hidden_size=4).values():
        trained(block)
    return model
