"""The two papers' equations, one cell or step at a time. They share no code with the library."""

import torch

_LAYER_OPTIONS = ("channels_first", "return_states")


def _visit(R, S, corner):
    rows = range(R) if corner[0] == "t" else range(R - 1, -1, -1)
    cols = range(S) if corner[1] == "l" else range(S - 1, -1, -1)
    return [(r, s) for r in rows for s in cols]


def grid_lstm(
    x,
    weight_ih,
    weight_hh,
    bias=None,
    *,
    x_vertical=None,
    mask=None,
    row_state=None,
    col_state=None,
    corners=None,
    merge="sum",
    recompute=False,
):
    """Equations 1-16."""
    B, R, S, _ = x.shape
    D, H = weight_hh.shape[0], weight_hh.shape[3] // 2
    inputs = (x, x if x_vertical is None else x_vertical)
    zero = x.new_zeros(B, 2 * H)
    directions = []
    for d, corner in enumerate(corners or ("tl", "br", "tr", "bl")[:D]):
        rows = [zero if row_state is None else row_state[:, r, d] for r in range(R)]
        cols = [zero if col_state is None else col_state[:, s, d] for s in range(S)]
        cells = {}
        for r, s in _visit(R, S, corner):
            live = x.new_ones(B, 1, dtype=torch.bool) if mask is None else mask[:, r, s, None]
            new = []
            for axis, before in enumerate((rows[r], cols[s])):
                W, U = weight_ih[axis], weight_hh[d, axis]
                total = torch.where(live, inputs[axis][:, r, s], 0) @ W.T
                total = total + rows[r][:, :H] @ U[:, :H].T + cols[s][:, :H] @ U[:, H:].T
                if bias is not None:
                    total = total + bias[d, axis]
                i, f, g, o = total.split(H, 1)
                c = f.sigmoid() * before[:, H:] + i.sigmoid() * g.tanh()
                h = o.sigmoid() * c.tanh()
                new.append(torch.where(live, torch.cat([h, c], 1), 0))
            rows[r], cols[s] = new
            cells[r, s] = torch.cat(new, 1)
        directions.append(torch.stack([cells[at] for at in sorted(cells)], 1).view(B, R, S, 4 * H))
    stacked = torch.stack(directions, 3)
    return stacked if merge == "stack" else stacked.sum(3)


def grid_lstm_2d(
    x, weight_ih, weight_hh, bias, weight_out=None, bias_out=None, *, mask=None, **options
):
    """The sweep, and a linear map of every direction's h and h'."""
    channels_first, return_states = (options.pop(name, False) for name in _LAYER_OPTIONS)
    x, H = x.permute(0, 2, 3, 1) if channels_first else x, weight_hh.shape[3] // 2
    swept = grid_lstm(x, weight_ih, weight_hh, bias, mask=mask, merge="stack", **options)
    out = torch.cat([swept[..., :H], swept[..., 2 * H : 3 * H]], 4).flatten(3)
    if weight_out is not None:
        out = out @ weight_out.T + (0 if bias_out is None else bias_out)
        out = out if mask is None else out * mask[..., None]
    out = out.permute(0, 3, 1, 2) if channels_first else out
    if not return_states:
        return out
    corners = options.get("corners") or ("tl", "br", "tr", "bl")[: len(weight_hh)]
    lasts = [(d, *_visit(*x.shape[1:3], corner)[-1]) for d, corner in enumerate(corners)]
    rows = torch.stack([swept[:, :, s, d, : 2 * H] for d, _, s in lasts], 2)
    return out, rows, torch.stack([swept[:, r, :, d, 2 * H :] for d, r, _ in lasts], 2)


def attention_grid_lstm(
    projected, alpha, weight_hh, *, images=None, readout="last", recompute=False
):
    """Equations 19-20, with the modulation and output gates of 1-12."""
    projected = projected if images is None else projected[images]
    if alpha.dim() == 4:
        each = [
            attention_grid_lstm(projected, a, weight_hh, readout=readout) for a in alpha.unbind(1)
        ]
        return torch.stack(each, 1)
    B, R, S = alpha.shape
    H = weight_hh.shape[2] // 2
    rows, cols = [projected.new_zeros(B, 2 * H)] * R, [projected.new_zeros(B, 2 * H)] * S
    for r, s in _visit(R, S, "tl"):
        v = alpha[:, r, s, None]
        new = []
        for axis, before in enumerate((rows[r], cols[s])):
            U = weight_hh[axis]
            total = (
                projected[:, r, s, axis] + rows[r][:, :H] @ U[:, :H].T + cols[s][:, :H] @ U[:, H:].T
            )
            g, o = total.split(H, 1)
            c = (1 - v) * before[:, H:] + v * g.tanh()
            new.append(torch.cat([o.sigmoid() * c.tanh(), c], 1))
        rows[r], cols[s] = new
    return torch.cat([rows[-1], cols[-1]] if readout == "last" else [sum(rows), sum(cols)], 1)


def sentinel_lstm(x, weight_ih, weight_hh, bias=None, *, state=None, lengths=None):
    """Equations 4, 9 and 10 of the adaptive attention paper, one sample at a time."""
    B, T, _ = x.shape
    H = weight_hh.shape[1]
    # Gives every argument a gradient, even if all lengths are zero.
    given = [tensor for tensor in (x, weight_ih, weight_hh, bias) if tensor is not None]
    zero = x.new_zeros(H) + sum(tensor[:0].sum() for tensor in given)
    samples = []
    for b in range(B):
        h, m = (zero, zero) if state is None else (state[0][b], state[1][b])
        outputs, sentinels = [zero] * T, [zero] * T
        for t in range(T if lengths is None else lengths[b]):
            total = weight_ih @ x[b, t] + weight_hh @ h + (0 if bias is None else bias)
            i, f, g, o, *fifth = total.split(H)
            m = f.sigmoid() * m + i.sigmoid() * g.tanh()
            outputs[t] = h = o.sigmoid() * m.tanh()
            sentinels[t] = fifth[0].sigmoid() * m.tanh() if fifth else zero
        samples.append((torch.stack(outputs), torch.stack(sentinels), h, m))
    h, s, *last = map(torch.stack, zip(*samples, strict=True))
    return h, s, tuple(last)


def lstm(*arguments, **options):
    h, _, state = sentinel_lstm(*arguments, **options)
    return h, state


def adaptive_attention(query, keys, values, weight, *, sentinel=None, sentinel_key=None, mask=None):
    """Equations 6-8, 11 and 12 of the adaptive attention paper, one query at a time."""
    (B, Q, _), N = query.shape, keys.shape[1]
    contexts, alphas = [], []
    for b in range(B):
        seen = torch.arange(N, device=keys.device) if mask is None else mask[b].nonzero()[:, 0]
        for q in range(Q):
            z = (keys[b, seen] + query[b, q]).tanh() @ weight
            alpha = z.softmax(0)
            context, beta = alpha @ values[b, seen], z[:0]
            if sentinel is not None:
                own = (sentinel_key[b, q] + query[b, q]).tanh() @ weight
                alpha, beta = torch.cat([z, own[None]]).softmax(0).split([len(z), 1])
                context = beta * sentinel[b, q] + (1 - beta) * context
            contexts.append(context)
            alphas.append(torch.cat([z.new_zeros(N).index_put((seen,), alpha), beta]))
    return torch.stack(contexts).unflatten(0, (B, Q)), torch.stack(alphas).unflatten(0, (B, Q))


def spatial_attention(
    keys,
    score_weight,
    query,
    images,
    score_bias=None,
    values=None,
    projected=None,
    weight_hh=None,
    norm_weight=None,
    norm_bias=None,
    edges=False,
    eps=None,
):
    """Equations 17-20 of the BiGrid paper, one query at a time."""
    contexts, alphas = [], []
    for q, b in zip(query, images, strict=True):
        z = (keys[b] + q).tanh() @ score_weight
        alpha = (z if score_bias is None else (z + score_bias).tanh()).exp()
        alpha, context = alpha / alpha.sum(), 0
        if projected is not None:
            grid, readout = alpha.view(1, *projected.shape[1:3]), "edges" if edges else "last"
            (context,) = attention_grid_lstm(projected[b][None], grid, weight_hh, readout=readout)
        if norm_weight is not None:
            spread = (context.var(correction=0) + eps).sqrt()
            context = (context - context.mean()) / spread * norm_weight + norm_bias
        contexts.append(context if values is None else context + alpha @ values[b])
        alphas.append(alpha)
    return torch.stack(contexts), torch.stack(alphas)


def word_loop(
    images,
    query_weight,
    context_weight,
    recurrent_weight,
    context,
    inputs,
    captions,
    counts,
    prefix_counts,
    context_bias=0,
    **attention,
):
    """Equations 17-26 of the BiGrid paper, a caption at a time, and each prefix from its start."""
    A, inputs, found = len(query_weight), inputs.split(prefix_counts), {}

    def step(sums, c):
        i, f, g, o = sums.split(A)
        c = f.sigmoid() * c + i.sigmoid() * g.tanh()
        return o.sigmoid() * c.tanh(), c

    for caption in range(counts[0]):
        contexts = [context[caption]]
        for end in (t for t, count in enumerate(counts) if caption < count):
            prefix = prefix_counts[end] - counts[end] + caption
            assert captions[prefix] == caption
            h = c = context.new_zeros(A)
            for t, v in enumerate(contexts):
                seen = context_weight @ v + context_bias
                h, c = step(inputs[t][prefix] + recurrent_weight @ h + seen[: 4 * A], c)
            if len(seen) > 4 * A:
                h = h + step(inputs[end][prefix] + seen[4 * A :], 0)[0]
            found[end, caption] = h, contexts[-1]
            query = (query_weight @ h)[None]
            contexts.append(
                spatial_attention(query=query, images=images[caption, None], **attention)[0][0]
            )
    return tuple(map(torch.stack, zip(*(found[at] for at in sorted(found)), strict=True)))
