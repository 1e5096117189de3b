"""Sorts a model's parameters into groups for optimizers."""

from typing import Any

from torch import nn


def parameter_groups(model: nn.Module, weight_decay: float = 0.01) -> list[dict[str, Any]]:
    """Sorts a model's trainable parameters into three groups, for `torch.optim`.

    The usual rule, which decays every parameter of two or more axes, would decay a grid's gate
    biases (D,2,4H), and so erase its memory spans. Muon takes the first group only.

    Args:
        model: any module, with or without layers of this package.
        weight_decay: that of the first two groups.

    Returns:
        Three groups, of which any may be empty:

        - the weight matrices;
        - the other weights: a grid's stacked gate weights, convolutions and embeddings;
        - without decay: biases, what has fewer than two axes, and what a module names in its
          `no_weight_decay()`, as timm's models do.

    Example:
        >>> import torch, gridlstm
        >>> model = gridlstm.GridLSTMBlock(32)
        >>> optimizer = torch.optim.AdamW(gridlstm.parameter_groups(model, weight_decay=0.05))
        >>> [group["weight_decay"] for group in optimizer.param_groups]
        [0.05, 0.05, 0.0]
        >>> matrices, *others = gridlstm.parameter_groups(model)
        >>> optimizers = torch.optim.Muon([matrices]), torch.optim.AdamW(others)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module; got {type(model).__name__}")
    if not weight_decay >= 0:
        raise ValueError(f"weight_decay must be zero or more; got {weight_decay!r}")
    exempt: set[nn.Parameter] = set()
    embeddings: set[nn.Parameter] = set()
    for module in model.modules():
        # Of the class, since a wrapper such as torch.compile's passes on its model's attributes.
        if no_weight_decay := getattr(type(module), "no_weight_decay", None):
            exempt_names = no_weight_decay(module)
            exempt.update(p for name, p in module.named_parameters() if name in exempt_names)
        if isinstance(module, nn.Embedding | nn.EmbeddingBag):
            embeddings.update(module.parameters())

    groups: list[dict[str, Any]] = [
        {"params": [], "weight_decay": decay} for decay in (weight_decay, weight_decay, 0.0)
    ]
    matrices, weights, undecayed = (group["params"] for group in groups)
    for name, parameter in model.named_parameters():
        if not parameter.requires_grad:
            continue
        if parameter.dim() < 2 or name.rpartition(".")[2] == "bias" or parameter in exempt:
            undecayed.append(parameter)
        elif parameter.dim() == 2 and parameter not in embeddings:
            matrices.append(parameter)
        else:
            weights.append(parameter)
    return groups
