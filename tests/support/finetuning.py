"""Data from a tiny CNN with random weights, which needs no download."""

import pytest
import safetensors.torch
import torch

from gridlstm.captioning.cli import main
from support.training import flags, shrunk


def finetuning_command(scenes, folder):
    """Prepares `folder`/data, and returns the start of a command that trains on it."""
    import timm

    torch.manual_seed(0)
    weights = folder / "cnn.safetensors"
    safetensors.torch.save_file(timm.create_model("test_resnet").state_dict(), weights)
    sources = [f"--captions={scenes}", f"--images={scenes.parent / 'images'}", "--limit=14"]
    backbone = ["--backbone=test_resnet", f"--weights={weights}", "--size=48", "--resize=56"]
    with pytest.raises(SystemExit, match="0"):
        main(["prepare", *sources, *backbone, f"--out={folder / 'data'}"])
    weights.unlink()
    rates = {"learning_rate": 0.01, "finetune_learning_rate": 0.01}
    settings = flags(shrunk("adaptive", batch_images=4, **rates))
    return ("train", "--data", folder / "data", "--model=adaptive", "--device=cpu", *settings)
