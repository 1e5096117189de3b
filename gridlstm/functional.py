"""These functions run the ops on weights that you pass in.

B is the batch, R rows, S columns, C the input size, H the hidden size, D directions, and K captions
or beams per image. An axis of size 2 is horizontal, vertical. T is steps, Q queries per image, N
regions, A the width of the attention scores, and E that of the values.

The BiGrid paper is "Image Caption Generation with Hierarchical Contextual Visual Spatial
Attention". The adaptive attention paper is "Knowing When to Look: Adaptive Attention via A Visual
Sentinel for Image Captioning".
"""

from collections.abc import Sequence

from torch import Tensor

from gridlstm import _checks, _fx
from gridlstm._corners import as_corners, to_flips
from gridlstm._ops.adaptive_attention import AdaptiveAttention, check_adaptive_attention
from gridlstm._ops.attention_grid_lstm import AttentionGridLstm, check_attention_grid_lstm
from gridlstm._ops.cells import State
from gridlstm._ops.core.dispatch import dispatch
from gridlstm._ops.grid_lstm import GridLstm, check_grid_lstm
from gridlstm._ops.sentinel_lstm import SentinelLstm, check_lstm
from gridlstm._precision import autocast

__all__ = [
    "State",
    "adaptive_attention",
    "attention_grid_lstm",
    "grid_lstm",
    "lstm",
    "sentinel_lstm",
]


def grid_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    *,
    x_vertical: Tensor | None = None,
    mask: Tensor | None = None,
    row_state: Tensor | None = None,
    col_state: Tensor | None = None,
    corners: Sequence[str] | None = None,
    merge: str = "sum",
    recompute: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Sweeps a Grid LSTM over a batch of grids, from one to four corners.

    Each cell runs two LSTM steps. The horizontal LSTM takes its state (h, c) from the previous cell
    in the row, and the vertical LSTM takes (h', c') from the previous cell in the column. The gates
    of both see that h and that h'. These are equations 1-16 of the BiGrid paper.

    Args:
        x: (B,R,S,C), the input of the horizontal LSTM.
        weight_ih: (2,4H,C), shared by the directions. The gates are i, f, g, o, as in nn.LSTM.
        weight_hh: (D,2,4H,2H). Its columns take the h of the previous cell in the row, then the h'
            of the previous cell in the column.
        bias: (D,2,4H).
        x_vertical: (B,R,S,C), the input of the vertical LSTM; x by default.
        mask: bool, (B,R,S) or a shape that broadcasts to it, such as (B,1,S) or (B,S). A False cell
            outputs zeros and passes zeros on, even if its x is NaN. So if no states are given, a
            padded image gets the same result as the unpadded one.
        row_state: (B,R,D,2H), the h and c that enter each row; zero by default.
        col_state: (B,S,D,2H), the h' and c' that enter each column; zero by default.
        corners: where each direction starts, such as "tl" for the top left. The default is the
            first D of ("tl", "br", "tr", "bl").
        merge: "sum" adds the directions, and "stack" keeps them apart.
        recompute: keep only the arguments for backward, which then runs the sweep again.
        backend: "auto", or one of `gridlstm.backends()`.

    Returns:
        Each cell's h, c, h' and c', concatenated. The shape is (B,R,S,4H), or (B,R,S,D,4H) if
        stacked. In every direction, the cells are in the same order as in x.

    Example:
        >>> import torch
        >>> from gridlstm.functional import grid_lstm
        >>> weight_ih, weight_hh = torch.randn(2, 32, 3), torch.randn(4, 2, 32, 16)  # H = 8
        >>> grid_lstm(torch.randn(1, 4, 5, 3), weight_ih, weight_hh).shape
        torch.Size([1, 4, 5, 32])
    """
    if _fx.is_traced(x, weight_hh):
        return _fx.record(grid_lstm, locals())
    x, x_vertical, weight_ih, weight_hh, bias, row_state, col_state = autocast(
        x, x_vertical, weight_ih, weight_hh, bias, row_state, col_state
    )
    check_grid_lstm(x, x_vertical, weight_ih, weight_hh, bias, row_state, col_state)
    mask = _checks.as_mask(mask, "B,R,S", x.shape[:3], "x", x)
    _checks.check_choice("merge", merge, _checks.MERGES)
    directions = int(weight_hh.shape[0])
    corners = as_corners("corners", directions if corners is None else corners)
    if len(corners) != directions:
        raise ValueError(f"corners names {len(corners)} directions, but weight_hh has {directions}")

    if mask is not None:  # a NaN would reach the gradient of weight_ih, as 0 * NaN
        x = x.where(mask[..., None], 0)
        x_vertical = None if x_vertical is None else x_vertical.where(mask[..., None], 0)
    tensors = (x, x_vertical, weight_ih, weight_hh, bias, row_state, col_state, mask)
    options = (to_flips(corners), merge == "stack")
    return dispatch(GridLstm, tensors + options, backend, recompute)[0]


def attention_grid_lstm(
    projected: Tensor,
    alpha: Tensor,
    weight_hh: Tensor,
    *,
    images: Tensor | None = None,
    readout: str = "last",
    recompute: bool = False,
    backend: str = "auto",
) -> Tensor:
    """Summarizes a grid in one vector, with a Grid LSTM that is gated by attention weights.

    The sweep starts at the top left. alpha is the input gate, and 1 - alpha the forget gate. These
    are equations 19-20 of the BiGrid paper.

    Args:
        projected: (B,R,S,2,2H), W x + b for the gates g and o. It does not depend on alpha, so a
            decoder computes it once an image.
        alpha: (B,R,S) or (B,K,R,S), in [0,1]. It need not sum to one.
        weight_hh: (2,2H,2H). Its rows are the gates g and o, and its columns take h, then h'.
        images: integers that give each sample of alpha its index in `projected`. alpha may then
            have any batch size. The result is that of passing `projected[images]`, without the
            copy. On a GPU, an index out of range fails a device-side assertion, as it does in
            torch's indexing.
        readout: "last" gives the last cell's h, c, h' and c'. "edges" gives h and c summed down
            the last column, then h' and c' summed along the last row, so that every cell's memory
            reaches the result. The default is "last" here, but "edges" in `AttentionGridLSTM`.
        recompute: keep only the arguments for backward, which then runs the sweep again.
        backend: "auto", or one of `gridlstm.backends()`.

    Returns:
        The readout, (B,4H) or (B,K,4H).

    Example:
        >>> import torch
        >>> from gridlstm.functional import attention_grid_lstm
        >>> projected, weight_hh = torch.randn(2, 7, 7, 2, 16), torch.randn(2, 16, 16)  # H = 8
        >>> attention_grid_lstm(projected, torch.rand(2, 5, 7, 7), weight_hh).shape
        torch.Size([2, 5, 32])
    """
    if _fx.is_traced(projected, alpha):
        return _fx.record(attention_grid_lstm, locals())
    projected, alpha, weight_hh = autocast(projected, alpha, weight_hh)
    check_attention_grid_lstm(projected, alpha, weight_hh, images is not None)
    if images is not None:
        images = _checks.as_images(images, alpha.shape[0], projected)
    _checks.check_choice("readout", readout, _checks.READOUTS)
    single = alpha.dim() == 3
    alpha = alpha[:, None] if single else alpha
    arguments = (projected, alpha, weight_hh, images, readout == "edges")
    (out,) = dispatch(AttentionGridLstm, arguments, backend, recompute)
    return out.squeeze(1) if single else out


def sentinel_lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    *,
    state: State | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, State]:
    """Runs an LSTM with a fifth gate, which gives the sentinel s = sigmoid(gate) * tanh(c).

    With the same weights, h is that of `nn.LSTM`. These are equations 4, 9 and 10 of the adaptive
    attention paper.

    Args:
        x: (B,T,C). T = 1 is a decoding step.
        weight_ih: (5H,C). The gates are i, f, g, o, as in nn.LSTM, then the sentinel's.
        weight_hh: (5H,H).
        bias: (5H).
        state: (h, c), each (B,H); zero by default.
        lengths: (B) integers from 0 to T, in any order. Past its length, a sample outputs zeros
            and keeps its state, even if its x is NaN. On a GPU, a length out of range fails a
            device-side assertion.
        backend: "auto", or one of `gridlstm.backends()`.

    Returns:
        h (B,T,H), s (B,T,H), and the last (h, c).

    Example:
        >>> import torch
        >>> from gridlstm.functional import sentinel_lstm
        >>> weight_ih, weight_hh = torch.randn(40, 3), torch.randn(40, 8)  # H = 8
        >>> h, s, state = sentinel_lstm(torch.randn(2, 5, 3), weight_ih, weight_hh, lengths=[5, 2])
        >>> s.shape, bool(s[1, 2:].any())
        (torch.Size([2, 5, 8]), False)
    """
    if _fx.is_traced(x, weight_hh):
        return _fx.record(sentinel_lstm, locals())
    return _lstm(5, x, weight_ih, weight_hh, bias, state, lengths, backend)


def lstm(
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None = None,
    *,
    state: State | None = None,
    lengths: Tensor | Sequence[int] | None = None,
    backend: str = "auto",
) -> tuple[Tensor, State]:
    """Runs a plain LSTM: `sentinel_lstm` without its fifth gate, and so without s.

    Args:
        x: (B,T,C).
        weight_ih: (4H,C). The gates are i, f, g, o, as in nn.LSTM.
        weight_hh: (4H,H).
        bias: (4H).
        state, lengths, backend: as for `sentinel_lstm`.

    Returns:
        h (B,T,H), and the last (h, c).

    Example:
        >>> import torch
        >>> from gridlstm.functional import lstm
        >>> h, (h_last, c_last) = lstm(torch.randn(2, 5, 3), torch.randn(32, 3), torch.randn(32, 8))
        >>> h.shape, torch.equal(h[:, -1], h_last)
        (torch.Size([2, 5, 8]), True)
    """
    if _fx.is_traced(x, weight_hh):
        return _fx.record(lstm, locals())
    h, _, state = _lstm(4, x, weight_ih, weight_hh, bias, state, lengths, backend)
    return h, state


def _lstm(
    gates: int,
    x: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias: Tensor | None,
    state: State | None,
    lengths: Tensor | Sequence[int] | None,
    backend: str,
) -> tuple[Tensor, Tensor, State]:
    if state is not None:
        _checks.check_state(state, "B,H", (None, None))
    tensors = autocast(x, weight_ih, weight_hh, bias, *(state or (None, None)))
    check_lstm(gates, *tensors)
    if lengths is not None:
        lengths = _checks.as_lengths(lengths, "B", x.shape[:1], x.shape[1], x.device)
    h, s, h_last, c_last = dispatch(SentinelLstm, (*tensors, lengths), backend)
    return h, s, (h_last, c_last)


def adaptive_attention(
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    weight: Tensor,
    *,
    sentinel: Tensor | None = None,
    sentinel_key: Tensor | None = None,
    mask: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attends to an image's regions and to a sentinel.

    Each query scores each region as weight . tanh(key + query), and scores its sentinel in the same
    way. A softmax turns the scores into the weights alpha, and the sentinel's weight is called
    beta. The fused backends never store the (B,Q,N,A) tanh. These are equations 6-8, 11 and 12 of
    the adaptive attention paper.

    Args:
        query: (B,Q,A), a projection of the decoder's h, for all words and beams of each image.
        keys: (B,N,A), a projection of the regions.
        values: (B,N,E), the regions.
        weight: (A), which turns each tanh into a score.
        sentinel: (B,Q,E). Without it and its key, this is plain spatial attention.
        sentinel_key: (B,Q,A), a projection of the sentinel.
        mask: bool, (B,N), (B,1,1,N) or (N). A False region gets no weight, even if it holds NaN. If
            all of an image's are False, beta is 1; without a sentinel, the results are zeros.
        backend: "auto", or one of `gridlstm.backends()`.

    Returns:
        The context (B,Q,E), and alpha (B,Q,N+1) with beta last, or (B,Q,N) without a sentinel.
        The context is the weighted sum of the values and the sentinel. Both are differentiable.

    Example:
        >>> import torch
        >>> from gridlstm.functional import adaptive_attention
        >>> query, keys, values = torch.randn(2, 5, 8), torch.randn(2, 49, 8), torch.randn(2, 49, 6)
        >>> context, alpha = adaptive_attention(query, keys, values, weight=torch.randn(8))
        >>> context.shape, alpha.shape
        (torch.Size([2, 5, 6]), torch.Size([2, 5, 49]))
    """
    if _fx.is_traced(query, keys):
        return _fx.record(adaptive_attention, locals())
    tensors = autocast(query, keys, values, weight, sentinel, sentinel_key)
    check_adaptive_attention(*tensors)
    mask = _checks.as_mask(mask, "B,N", keys.shape[:2], "query", query)
    context, alpha = dispatch(AdaptiveAttention, (*tensors, mask), backend)
    return context, alpha
