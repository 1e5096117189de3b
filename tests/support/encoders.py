"""Tiny vision models: timm's, a detector, and encoders of transformers that give a 4x4 grid."""

import torch

SIDE = 64
_VIT = {
    "image_size": SIDE,
    "patch_size": 16,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 16,
}
_TEXT = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
_SWIN = {"image_size": SIDE, "patch_size": 8, "embed_dim": 6, "depths": [1, 1]}
_SWIN |= {"num_heads": [1, 1], "window_size": 2}
_STAGES = {"hidden_sizes": [6, 6, 12], "depths": [1, 1, 1]}
FAMILIES = {
    **dict.fromkeys(("vit", "deit", "beit", "dinov2", "dinov2_with_registers"), _VIT),
    **dict.fromkeys(("ijepa", "vit_mae", "vit_msn"), _VIT),
    "dinov3_vit": _VIT | {"num_register_tokens": 4},
    **dict.fromkeys(("clip", "siglip"), {"vision_config": _VIT, "text_config": _TEXT}),  # noqa: RUF024
    **dict.fromkeys(("swin", "swinv2"), _SWIN),
    "resnet": _STAGES | {"embedding_size": 6, "layer_type": "basic"},
    "convnext": _STAGES | {"num_stages": 3},
}


def saved_encoder(folder, family, like=None, **settings):
    """Saves it with an image processor, and returns it."""
    import transformers

    config = transformers.AutoConfig.for_model(family, **FAMILIES[like or family] | settings)
    model = transformers.AutoModel.from_config(config).eval()
    model.save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": SIDE, "width": SIDE}).save_pretrained(folder)
    return model


def saved_timm_model(folder, name="test_resnet", pickled=False):
    """Saves one with random weights as timm does for the hub, and returns it."""
    import timm

    model = timm.create_model(name).eval()
    for weight in model.parameters():  # some start at zero
        weight.data += 0.01 * torch.randn_like(weight)
    timm.models._hub.save_for_hf(model, folder, safe_serialization=not pickled)
    return model


def saved_detector(folder):
    """A tiny DETR whose two queries both see a traffic light, with probability 0.8."""
    import transformers

    sizes = {"encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    config = transformers.DetrConfig(
        use_timm_backbone=False,
        use_pretrained_backbone=False,
        backbone=None,
        backbone_config=transformers.ResNetConfig(
            embedding_size=4, hidden_sizes=[8], depths=[1], out_features=["stage1"]
        ),
        d_model=16,
        num_queries=2,
        id2label={0: "N/A", 1: "traffic_light"},
        **sizes,
    )
    model = transformers.DetrForObjectDetection(config)
    outputs = {
        model.class_labels_classifier: torch.tensor([0.1, 0.8, 0.1]).log(),
        model.bbox_predictor.layers[-1]: torch.tensor([0.5, 0.25, 0.5, 0.25]).logit(),
    }
    for layer, bias in outputs.items():
        layer.load_state_dict({"weight": torch.zeros_like(layer.weight), "bias": bias})
    model.save_pretrained(folder)
    size = {"shortest_edge": 32, "longest_edge": 64}
    transformers.DetrImageProcessor(size=size).save_pretrained(folder)
    return folder
