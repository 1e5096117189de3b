"""The vision layer against timm's LSTM2d, and a single large image on one thread and on two."""

import functools

import pytest
import torch
from measure import DEVICE, FUSED, checked
from timm.models.sequencer import LSTM2d

import gridlstm
from support.with_backward import with_backward


@pytest.mark.parametrize(("B", "side", "C", "H"), [(8, 14, 96, 32), (8, 28, 192, 48)])
def test_against_lstm2d(race, B, side, C, H):
    """Both get channels-last memory, which is the only kind that LSTM2d takes."""
    x, d_out = torch.randn(2, B, side, side, C, device=DEVICE)
    image, d_image = (tensor.permute(0, 3, 1, 2) for tensor in (x, d_out))
    layer = gridlstm.GridLSTM2d(C, C, H, device=DEVICE)
    ours = functools.partial(with_backward, layer, image.requires_grad_(), d_image)
    works = checked({name: functools.partial(ours, name) for name in (*FUSED, "reference")})
    theirs = functools.partial(with_backward, LSTM2d(C, H).to(DEVICE), x.requires_grad_(), d_out)
    theirs()
    row = f"`GridLSTM2d` {B}, {side}×{side}, {C}, {H}, with backward"
    race("vision", row, {name: works[name] for name in FUSED} | {"LSTM2d": theirs}, rounds=21)


@pytest.mark.skipif(DEVICE.type != "cpu", reason="it compares numbers of CPU threads")
def test_threads_in_one_image(race):
    layer, x = gridlstm.GridLSTM(64, 64), torch.randn(1, 128, 128, 64, requires_grad=True)
    d_out, usual = torch.randn(1, 128, 128, 4 * 64), torch.get_num_threads()

    def on_threads(count):
        torch.set_num_threads(count)
        try:
            return with_backward(layer, x, d_out, "cpu")
        finally:
            torch.set_num_threads(usual)

    works = {"one thread": lambda: on_threads(1), "two threads": lambda: on_threads(2)}
    race("threads", "`GridLSTM` 1, 128×128, 64, 64, with backward", checked(works), rounds=9)
