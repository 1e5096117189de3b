"""The ops of a decoder's words with keyword arguments, as the others have, and their problems."""

import torch

from gridlstm import _model_ops
from support.problems import normal_draws

# The parts of the attention: as the paper prints it, as `bigrid` has it, and soft attention.
PAPER = {"score_bias", "grid"}
BIGRID = {"values", "grid", "norm", "edges"}
SOFT = {"score_bias", "values"}

_OPTIONAL = ("score_bias", "values", "projected", "weight_hh", "norm_weight", "norm_bias")
_DEFAULTS = dict.fromkeys(_OPTIONAL) | {"edges": False, "eps": 1e-5}


def spatial_attention(**arguments):
    return _model_ops.spatial_attention(**_DEFAULTS | arguments)


def word_loop(**arguments):
    return _model_ops.word_loop(**_DEFAULTS | {"context_bias": None} | arguments)


def _attention_problem(normal, B, M, R, S, A, H, parts):
    """The rows' images are in no order, and the last image has no row unless it is the only one."""
    problem = {"keys": normal(B, R * S, A), "score_weight": normal(A, scale=2 * A**-0.5)}
    problem["images"] = (normal(M).abs() * 1000).long() % max(B - 1, 1)
    optional = {
        "score_bias": {"score_bias": normal(1, scale=0.5)},
        "values": {"values": normal(B, R * S, 4 * H)},
        "grid": {
            "projected": normal(B, R, S, 2, 2 * H),
            "weight_hh": normal(2, 2 * H, 2 * H, scale=(2 * H) ** -0.5),
        },
        "norm": {"norm_weight": normal(4 * H), "norm_bias": normal(4 * H), "eps": 1e-3},
        "edges": {"edges": True},
    }
    return problem | {
        name: value for part in sorted(parts) for name, value in optional[part].items()
    }


def word_problem(B, M, R, S, A, H, parts):
    normal = normal_draws(0)
    return _attention_problem(normal, B, M, R, S, A, H, parts) | {"query": normal(M, A)}


def loop_problem(B, counts, R, S, A, H, parts, bidirectional=True):
    normal, rows = normal_draws(0), (8 if bidirectional else 4) * A
    groups = counts[::-1] if bidirectional else counts[:1]
    prefix_counts = [sum(counts[t:]) for t in range(len(counts))] if bidirectional else counts
    return _attention_problem(normal, B, counts[0], R, S, A, H, parts) | {
        "query_weight": normal(A, A, scale=2 * A**-0.5),
        "context_weight": normal(rows, 4 * H, scale=(4 * H) ** -0.5),
        **({"context_bias": normal(rows, scale=0.5)} if bidirectional else {}),
        "recurrent_weight": normal(4 * A, A, scale=A**-0.5),
        "context": normal(counts[0], 4 * H),
        "inputs": normal(sum(prefix_counts), 4 * A),
        "captions": torch.cat([torch.arange(count) for count in groups]),
        "counts": counts,
        "prefix_counts": prefix_counts,
    }
