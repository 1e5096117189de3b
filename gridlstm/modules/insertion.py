"""Adds GridLSTMBlocks to a model, without editing its code or renaming its parameters.

Earlier pickles of such a model look for `RunBlock` and `SetGridSize` here.
"""

import contextlib
import difflib
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from gridlstm._ambient import ambient
from gridlstm.modules import _attachment, _layouts, _tokens, _transformers
from gridlstm.modules._attachment import RunBlock, SetGridSize
from gridlstm.modules.vision import GridLSTMBlock, GridSize


class _Output(NamedTuple):
    value: Any
    earlier: Sequence[_layouts.FeatureMap]


def insert_blocks(
    model: nn.Module,
    after: str | Iterable[str],
    example: Tensor | tuple[Any, ...] | Mapping[str, Any],
    *,
    input_format: str | None = None,
    grid_size: GridSize = None,
    num_prefix_tokens: int | None = None,
    **options: Any,
) -> dict[str, GridLSTMBlock]:
    """Adds a GridLSTMBlock after each of the named modules of a model, in place.

    The model gives the same outputs until the blocks are trained, and keeps the keys of its
    `state_dict`. To load one that has the blocks, repeat this call first. If the call raises, the
    model is as it was. A module that later replaces a named one takes over its block.

    Args:
        model: a CNN, a channels-last model or a ViT.
        after: names from `model.named_modules()`. Each module must run once, and return an image,
            tokens (B,N,C) in row-major order, or a tuple that starts with either.
        example: an input, a tuple of arguments, or a dict of keyword arguments. The model runs on
            it twice, in eval mode, to show each output's width, layout, device and dtype.
        input_format: "NCHW" or "NHWC", if the shapes do not tell which axis has the channels.
        grid_size: the tokens' rows and columns, if the shapes do not tell them. Without it, a block
            takes them from the output of the model's patch embedding in each call.
        num_prefix_tokens: the class and register tokens, if there are more than 8.
        **options: for each `GridLSTMBlock`, such as `hidden_size`.

    Returns:
        The new blocks, by the names in `after`.

    Example:
        >>> import torch, gridlstm
        >>> model = torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU())
        >>> images = torch.randn(1, 3, 8, 12)
        >>> before = model(images)
        >>> blocks = gridlstm.insert_blocks(model, after=["1"], example=images)
        >>> blocks["1"].in_channels, torch.equal(model(images), before)
        (16, True)
    """
    _tokens.check_prefix(num_prefix_tokens)
    hosts = _find_modules(model, [after] if isinstance(after, str) else list(after))
    outputs, maps = _record_outputs(model, hosts, example)
    dtypes = {parameter.dtype for parameter in model.parameters()}
    blocks = {}
    with contextlib.ExitStack() as undo:
        for name, (output, earlier) in outputs.items():
            x, source = _layouts.features(name, output), None
            # Under autocast, the activations' dtype is not the parameters'.
            dtype = x.dtype if x.dtype in dtypes else None
            kwargs: dict[str, Any] = {"device": x.device, "dtype": dtype, **options}
            if x.dim() == 4:
                layout = input_format or _layouts.image_format(name, x, maps)
                _, channels, rows, cols = (x if layout == "NCHW" else x.movedim(3, 1)).shape
                grid = (rows, cols)
                block = GridLSTMBlock(channels, input_format=layout, **kwargs)
            else:
                if grid_size is None:
                    grid, source = _layouts.token_grid(name, x, earlier, num_prefix_tokens)
                else:
                    grid = _tokens.as_grid(grid_size)
                prefix = _tokens.count_prefix(x.shape[1], grid, num_prefix_tokens)
                block = GridLSTMBlock(
                    x.shape[2], grid_size=grid, num_prefix_tokens=prefix, **kwargs
                )
            if source is not None:
                block.image_grid = ambient()
                hook = SetGridSize(block.image_grid, source.merges)
                undo.callback(source.module.register_forward_hook(hook).remove)
            block.reductions = _layouts.reductions(grid, earlier)
            if _attachment.has_block(hosts[name]):
                raise ValueError(f"after must name modules without a block; {name!r} has one")
            run = RunBlock(_attachment.CHILD, in_tuple=x is not output, tokens=x.dim() == 3)
            _attachment.attach(block.train(hosts[name].training), hosts[name], run, undo)
            blocks[name] = block
        # A module that loops over its children would now run its block twice.
        watched = {f"the block after {name}": blocks[name] for name in blocks}
        _record_outputs(model, watched, example)
        undo.pop_all()
    _attachment.keep_connected(model)
    _transformers.accept_saved_names(model)
    return blocks


def _find_modules(model: nn.Module, names: Sequence[str]) -> dict[str, nn.Module]:
    modules = dict(model.named_modules(remove_duplicate=False))
    if not names:
        raise ValueError("after must name at least one module")
    for name in names:
        if name not in modules:
            close = difflib.get_close_matches(str(name), modules)
            hint = f" Close names are {close}" if close else ""
            raise ValueError(f"after must hold names from named_modules(); got {name!r}.{hint}")
    return {name: modules[name] for name in names}


def _record_outputs(
    model: nn.Module, watched: Mapping[str, nn.Module], example: Any
) -> tuple[dict[str, _Output], list[_layouts.FeatureMap]]:
    """Runs the model, and returns the watched modules' outputs and every feature map.

    The model's modes and running statistics stay as they were.
    """
    maps: list[_layouts.FeatureMap] = []
    calls: dict[nn.Module, list[_Output]] = {module: [] for module in watched.values()}

    def record(module: nn.Module, inputs: Any, output: Any) -> None:
        if isinstance(module, _layouts.SPATIAL_LAYERS) and getattr(output, "ndim", None) == 4:
            input_shape = inputs[0].shape if inputs else output.shape
            maps.append(_layouts.FeatureMap(module, output.shape, input_shape))
        if module in calls:
            calls[module].append(_Output(output, maps.copy()))

    with contextlib.ExitStack() as restore, torch.no_grad():
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
            if module in calls or isinstance(module, _layouts.SPATIAL_LAYERS):
                restore.callback(module.register_forward_hook(record).remove)
            module.training = False
        if isinstance(example, Mapping):
            model(**example)
        else:
            model(*(example if isinstance(example, tuple) else (example,)))
    for name, module in watched.items():
        if len(calls[module]) != 1:
            raise ValueError(
                f"after must name modules that run once; {name!r} ran {len(calls[module])} times "
                "on the example. Name a module inside it, or around it"
            )
    return {name: calls[module][0] for name, module in watched.items()}, maps
