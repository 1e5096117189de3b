"""A stride shrinks the result of GridLSTM2d and GridLSTM3d, and `output_mask` their mask."""

import itertools

import pytest
import torch

from gridlstm import GridLSTM2d, GridLSTM3d, padding_mask
from support.accuracy import assert_close
from support.backends import CPU
from support.layers import Image, Volume, loss

CASES = [
    (Image, (6, 7), (2, 3)),
    (Image, (4, 5), (16, 1)),
    (Image, (1, 1), (2, 2)),
    (Image, (2, 3), (1, 1)),
    (Volume, (3, 4, 5), (2, 1, 3)),
    (Volume, (2, 3, 3), (4, 2, 2)),
]


def window_by_window(out, mask, stride):
    """The mean of the unmasked cells of each window, and whether it has any."""
    axes = tuple(range(-len(stride), 0))
    spans = [
        [slice(start, start + step) for start in range(0, size, step)]
        for size, step in zip(out.shape[2:], stride, strict=True)
    ]
    windows = [(..., *window) for window in itertools.product(*spans)]
    sums = torch.stack([out[window].sum(axes) for window in windows], -1)
    counts = torch.stack([mask[window].sum(axes) for window in windows], -1)
    grid = [len(span) for span in spans]
    return (sums / counts.clamp(min=1)[:, None]).unflatten(2, grid), counts.unflatten(1, grid) > 0


@pytest.mark.parametrize(("host", "size", "stride"), CASES)
@pytest.mark.parametrize("masked", [False, True])
def test_the_mean_is_over_a_windows_unmasked_cells(host, size, stride, masked):
    pooled, plain = host(stride=stride, pool="mean").layer, host().layer
    plain.load_state_dict(pooled.state_dict())
    x = torch.randn(3, 5, *size, requires_grad=True)
    mask = torch.rand(3, *size) > 0.6 if masked else None
    with CPU.active():
        out = pooled(x, mask)
        whole_mask = mask if masked else torch.ones(3, *size, dtype=torch.bool)
        expected, kept = window_by_window(plain(x, mask), whole_mask, stride)
        assert_close(out, expected)
        assert_close(*(torch.autograd.grad(loss(y), x)[0] for y in (out, expected)))
    assert torch.equal(pooled.output_mask(x, whole_mask), kept)


@pytest.mark.parametrize(("host", "size", "stride"), CASES)
@pytest.mark.parametrize("pool", ["first", "mean"])
def test_the_output_mask_marks_the_results_padding(host, size, stride, pool):
    layer = host(stride=stride, pool=pool).layer
    x, mask = torch.randn(3, 5, *size), torch.rand(3, *size) > 0.6
    assert torch.equal(layer.output_mask(x, mask), layer(x, mask).any(1))
    assert torch.equal(layer.output_mask(x[0], mask[0]), layer(x[0], mask[0]).any(0))
    assert layer.output_mask(x) is None


@pytest.mark.parametrize("pool", ["first", "mean"])
def test_padded_lines_pass_through_two_layers_as_they_would_alone(pool):
    first, second = GridLSTM2d(5, 6, stride=(4, 2), pool=pool), GridLSTM2d(6, 6)
    x, lengths = torch.randn(2, 5, 4, 8), torch.tensor([8, 3])
    mask = torch.arange(8) < lengths[:, None]
    x[1, ..., 3:] = torch.nan
    out = second(first(x, mask), first.output_mask(x, mask))
    assert_close(out[1, ..., :2], second(first(x[1, ..., :3])))
    with padding_mask(mask[:, None]):
        assert torch.equal(second(first(x)), out)
        assert first.output_mask(x).sum((1, 2)).tolist() == [4, 2]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_large_window_keeps_its_precision(dtype):
    layer, x = Image(stride=64, pool="mean").layer, torch.randn(1, 5, 64, 64)
    mask = torch.zeros(1, 64, 64, dtype=torch.bool)
    mask[:, :1, :2] = True
    expected = layer(x, mask)
    assert_close(layer.to(dtype)(x.to(dtype), mask), expected, precision=dtype)


@pytest.mark.parametrize("kind", [GridLSTM2d, GridLSTM3d])
def test_the_pool_is_checked_and_printed(kind):
    assert "pool='mean'" in repr(kind(3, 4, stride=2, pool="mean"))
    with pytest.raises(ValueError, match=r"^pool must"):
        kind(3, 4, pool="max")
