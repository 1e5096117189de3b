"""Defines the layers of the adaptive attention paper.

That is "Knowing When to Look: Adaptive Attention via A Visual Sentinel for Image Captioning".
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from gridlstm import _checks, _fx, functional
from gridlstm._backends.select import CHOICES
from gridlstm._linear import Linear
from gridlstm._torch_compat import not_a_view
from gridlstm.functional import State
from gridlstm.modules._base import Device, Layer, draw_uniform


class SentinelLSTM(Layer):
    """An LSTM with a fifth gate for the sentinel: `functional.sentinel_lstm`, with its parameters.

    Args:
        input_size: C, the width of a step's input.
        hidden_size: H, the width of h, c and s.
        sentinel: if False, this is a plain LSTM, and s is None.
        bias: whether the gates have a bias.
        backend: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of the parameters.

    Shape:
        x is (B,T,C), and lengths (B). The results are h (B,T,H), s (B,T,H) and the last state. A
        state is (h, c), each (B,H).

    Example:
        >>> import torch, gridlstm
        >>> h, s, state = gridlstm.SentinelLSTM(3, 8)(torch.randn(2, 5, 3), lengths=[5, 2])
        >>> s.shape
        torch.Size([2, 5, 8])
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        *,
        sentinel: bool = True,
        bias: bool = True,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        _checks.check_size("input_size", input_size)
        _checks.check_size("hidden_size", hidden_size)
        _checks.check_choice("backend", backend, CHOICES)
        self.input_size, self.hidden_size = input_size, hidden_size
        self.sentinel, self.backend = sentinel, backend

        def parameter(*columns: int) -> nn.Parameter:
            shape = ((5 if sentinel else 4) * hidden_size, *columns)
            return nn.Parameter(torch.empty(shape, device=device, dtype=dtype))

        self.weight_ih, self.weight_hh = parameter(input_size), parameter(hidden_size)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", parameter() if bias else None)
        self.reset_parameters()

    def _initialize(self) -> None:
        """Draws every parameter uniformly within 1/sqrt(hidden_size), as in nn.LSTM."""
        bound = 1 / math.sqrt(self.hidden_size)
        for parameter in self.parameters():
            draw_uniform(parameter, bound)

    def forward(
        self,
        x: Tensor,
        state: State | None = None,
        *,
        lengths: Tensor | Sequence[int] | None = None,
    ) -> tuple[Tensor, Tensor | None, State]:
        """Maps x (B,T,input_size) to h and s, each (B,T,hidden_size), and the last (h, c)."""
        if _fx.is_traced(x):
            return _fx.record(self.forward, locals())
        tensors = (x, self.weight_ih, self.weight_hh, self.bias)
        if self.sentinel:
            return functional.sentinel_lstm(
                *tensors, state=state, lengths=lengths, backend=self.backend
            )
        h, state = functional.lstm(*tensors, state=state, lengths=lengths, backend=self.backend)
        return h, None, state

    def extra_repr(self) -> str:
        return (
            f"{self.input_size}, {self.hidden_size}, sentinel={self.sentinel}, "
            f"bias={self.bias is not None}, backend={self.backend!r}"
        )


class AdaptiveAttention(Layer):
    """Attention over an image's regions and the sentinel.

    It is `functional.adaptive_attention`, after the linear layers `key`, `query` and
    `sentinel_key`, which project the regions, h and s.

    Args:
        hidden_size: H, the width of h, s and the regions.
        attention_size: the width of the scores' hidden layer; H by default.
        sentinel: if False, this is plain spatial attention, and takes no s.
        backend: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of the parameters.

    Shape:
        h and s are (B,...,H), values (B,N,H), and mask (B,N). The results are the context
        (B,...,H), and alpha (B,...,N+1), or (B,...,N) without a sentinel.

    Example:
        >>> import torch, gridlstm
        >>> layer, values = gridlstm.AdaptiveAttention(8), torch.randn(2, 49, 8)
        >>> h, s = torch.randn(2, 2, 5, 8)
        >>> context, alpha = layer(h, values, s, keys=layer.project(values))
        >>> alpha.shape
        torch.Size([2, 5, 50])
    """

    def __init__(
        self,
        hidden_size: int,
        attention_size: int | None = None,
        *,
        sentinel: bool = True,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        width = hidden_size if attention_size is None else attention_size
        _checks.check_size("hidden_size", hidden_size)
        _checks.check_size("attention_size", width)
        _checks.check_choice("backend", backend, CHOICES)
        self.hidden_size, self.attention_size, self.backend = hidden_size, width, backend

        def projection() -> nn.Linear:
            return Linear(hidden_size, width, False, backend=backend, device=device, dtype=dtype)

        self.key, self.query = projection(), projection()
        self.sentinel_key = projection() if sentinel else None
        self.weight = nn.Parameter(torch.empty(width, device=device, dtype=dtype))
        self.reset_parameters()

    def _initialize(self) -> None:
        """Draws every weight uniformly within 1/sqrt(fan-in), as in nn.Linear."""
        for weight in self.parameters():
            draw_uniform(weight, 1 / math.sqrt(weight.shape[-1]))

    def project(self, values: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Projects `values` (B,N,hidden_size) to keys (B,N,attention_size) for all steps to reuse.

        A region where `mask` (B,N) is False gets a key of zeros.
        """
        if _fx.is_traced(values):
            return _fx.record(self.project, locals())
        _checks.check_lead("values", values, "B,N,H", (None, None, self.hidden_size))
        mask = _checks.as_mask(mask, "B,N", values.shape[:2], "values", values)
        # A NaN in a masked region would reach the gradient of W_v, as 0 * NaN.
        if mask is not None:
            return not_a_view(self.key(values.where(mask[..., None], 0)))
        # The mask may come with the later call. If none does, the NaN must still show.
        finite = values.isfinite().all(2, keepdim=True)
        return self.key(values.where(finite, 0)).where(finite, torch.nan)

    def forward(
        self,
        h: Tensor,
        values: Tensor,
        s: Tensor | None = None,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Attends to the regions `values`, and to the sentinel s if there is one.

        Args:
            h: (B,...,H), the decoder's output, with any number of words or beams for each image.
            values: (B,N,H), the regions.
            s: the sentinel, shaped like h.
            keys: `project(values)`, to save computing it in every call.
            mask: (B,N) bool. A False region gets no weight, and may hold NaN.

        Returns:
            The context, shaped like h, and alpha (B,...,N+1), or (B,...,N) without a sentinel.
        """
        if _fx.is_traced(h, values):
            return _fx.record(self.forward, locals())
        _checks.check_rows("h", h, "H", self.hidden_size)
        _checks.check_lead("values", values, "B,N,H", (h.shape[0], None, self.hidden_size))
        queries = (h.shape[0], math.prod(h.shape[1:-1]), self.hidden_size)
        sentinel = sentinel_key = None
        if self.sentinel_key is not None:
            if s is None:
                raise ValueError("s is missing. For attention without it, pass sentinel=False")
            _checks.check_tensor("s", s)
            if s.shape != h.shape:
                raise ValueError(f"s must have h's shape, {tuple(h.shape)}; got {tuple(s.shape)}")
            sentinel = s.reshape(queries)
            sentinel_key = self.sentinel_key(sentinel)
        elif s is not None:
            raise ValueError("s must be None, since this module was made with sentinel=False")
        context, alpha = functional.adaptive_attention(
            self.query(h.reshape(queries)),
            self.project(values, mask=mask) if keys is None else keys,
            values,
            self.weight,
            sentinel=sentinel,
            sentinel_key=sentinel_key,
            mask=mask,
            backend=self.backend,
        )
        alpha = alpha.view(*h.shape[:-1], alpha.shape[2])
        return not_a_view(context.view(h.shape)), not_a_view(alpha)

    def extra_repr(self) -> str:
        return f"{self.hidden_size}, {self.attention_size}, backend={self.backend!r}"


class SentinelAttentionCell(Layer):
    """A SentinelLSTM, then AdaptiveAttention, as a decoder uses them.

    The K captions or beams of an image share its `values` and `keys`, with no copy.

    Args:
        input_size: C, the width of a step's input.
        hidden_size: H, the width of the state and the regions.
        attention_size: the width of the scores' hidden layer; H by default.
        sentinel: if False, this is a plain LSTM with spatial attention.
        h_transform, s_transform: modules to apply to h and s, after the LSTM and before attention.
        backend: "auto", or one of `gridlstm.backends()`.
        device, dtype: those of the parameters.

    Shape:
        x is (B,C), values (B,N,H), and mask (B,N). The results are context + h (B,H), alpha
        (B,N+1), and the state. For K captions an image, x and the results have K after B.

    Example:
        >>> import torch, gridlstm
        >>> cell, values = gridlstm.SentinelAttentionCell(3, 8), torch.randn(2, 49, 8)
        >>> keys, state = cell.project(values), None
        >>> for x in torch.randn(4, 2, 3):
        ...     out, alpha, state = cell(x, values, state, keys=keys)
        >>> out.shape, alpha.shape
        (torch.Size([2, 8]), torch.Size([2, 50]))
    """

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        attention_size: int | None = None,
        *,
        sentinel: bool = True,
        h_transform: nn.Module | None = None,
        s_transform: nn.Module | None = None,
        backend: str = "auto",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if s_transform is not None and not sentinel:
            raise ValueError("s_transform needs sentinel=True")
        self.lstm = SentinelLSTM(
            input_size, hidden_size, sentinel=sentinel, backend=backend, device=device, dtype=dtype
        )
        self.attention = AdaptiveAttention(
            hidden_size,
            attention_size,
            sentinel=sentinel,
            backend=backend,
            device=device,
            dtype=dtype,
        )
        self.h_transform = nn.Identity() if h_transform is None else h_transform
        self.s_transform = nn.Identity() if s_transform is None else s_transform

    @property
    def backend(self) -> str:
        return self.lstm.backend

    @backend.setter
    def backend(self, name: str) -> None:
        self.lstm.backend = self.attention.backend = name

    def _initialize(self) -> None:
        """Resets the LSTM and the attention, and leaves the transforms as they are."""
        self.lstm.reset_parameters()
        self.attention.reset_parameters()

    def project(self, values: Tensor, *, mask: Tensor | None = None) -> Tensor:
        """Computes the `keys` of `values` (B,N,H) under `mask` (B,N), for all steps to reuse."""
        if _fx.is_traced(values):
            return _fx.record(self.project, locals())
        return self.attention.project(values, mask=mask)

    def forward(
        self,
        x: Tensor,
        values: Tensor,
        state: State | None = None,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, State]:
        """Runs one step, for x (B,C) or (B,K,C). It is `sequence` without the dimension T."""
        if _fx.is_traced(x, values):
            return _fx.record(self.forward, locals())
        _checks.check_rows("x", x, "C", self.lstm.input_size, ("B", "B,K"))
        out, alpha, state = self.sequence(x.unsqueeze(-2), values, state, keys=keys, mask=mask)
        return not_a_view(out.squeeze(-2)), not_a_view(alpha.squeeze(-2)), state

    def sequence(
        self,
        x: Tensor,
        values: Tensor,
        state: State | None = None,
        *,
        keys: Tensor | None = None,
        mask: Tensor | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Tensor, State]:
        """Runs all T steps at once, as in training.

        Args:
            x: (B,T,C), or (B,K,T,C) for K captions an image.
            values: (B,N,H), the regions.
            state: (h, c), each (B,H) or (B,K,H); zero by default.
            keys: `project(values)`, to save computing it in every call.
            mask: (B,N) bool. A False region gets no weight, and may hold NaN, whether or not
                `project` had the mask too.
            lengths: (B) or (B,K). Past its length, a caption's results are zeros.

        Returns:
            The context plus h (B,...,T,H), alpha (B,...,T,N+1), and the last state.
        """
        if _fx.is_traced(x, values):
            return _fx.record(self.sequence, locals())
        _checks.check_rows("x", x, "C", self.lstm.input_size, ("B,T", "B,K,T"))
        captions, letters = x.shape[:-2], "B" if x.dim() == 3 else "B,K"
        if state is not None:
            _checks.check_state(state, f"{letters},H", (*captions, self.lstm.hidden_size))
            state = (state[0].flatten(0, -2), state[1].flatten(0, -2))
        if lengths is not None:
            lengths = _checks.as_lengths(lengths, letters, captions, x.shape[-2], x.device)
        h, s, last = self.lstm(
            x.flatten(0, -3), state, lengths=None if lengths is None else lengths.flatten()
        )
        h = self.h_transform(h.unflatten(0, captions))
        s = None if s is None else self.s_transform(s.unflatten(0, captions))
        context, alpha = self.attention(h, values, s, keys=keys, mask=mask)
        out = context + h
        if lengths is not None:
            live = (torch.arange(x.shape[-2], device=x.device) < lengths[..., None])[..., None]
            out, alpha = out.where(live, 0), alpha.where(live, 0)
        h_last, c_last = (not_a_view(half.unflatten(0, captions)) for half in last)
        return out, alpha, (h_last, c_last)
