"""Replays a batch's forward and backward pass as a CUDA graph, in place of its many launches."""

import dataclasses
import functools
import gc
from collections.abc import Callable, Hashable
from typing import NamedTuple

import torch
from torch import Tensor

from gridlstm._diagnostics import dtype_of, is_out_of_memory
from gridlstm._torch_compat import add_each
from gridlstm.captioning.errors import UserError
from gridlstm.captioning.progress import logger
from gridlstm.models import CaptioningModel, PackedCaptions, RegionTexts
from gridlstm.models.config import TrainingConfig
from gridlstm.models.loss import training_loss

MAX_GRAPHS = 128  # batches of further shapes run without one
NO_ROOM = "they do not fit in the GPU's memory"


class CaptureError(UserError):
    """A capture that fails can leave torch's generator and allocator unable to go on."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"a CUDA graph could not be captured: {cause}. Try --set cuda_graphs=false"
        )
        self.cause = cause


def use_cuda_graphs(config: TrainingConfig, device: torch.device, epoch: int) -> bool:
    """Tells whether graphs are wanted, and this epoch's loss is the plain cross-entropy."""
    varies = config.is_self_critical(epoch) or config.sampling_chance(epoch)
    return config.cuda_graphs and Recorder.suits(device) and not varies


class Inputs(NamedTuple):
    features: Tensor
    captions: PackedCaptions
    regions: RegionTexts | None
    factor: Tensor  # of the summed loss, for its gradients

    def tensors(self) -> list[Tensor]:
        packed = [part for part in (self.captions, self.regions) if part is not None]
        fields = [value for part in packed for value in vars(part).values()]
        return [self.features, self.factor, *(f for f in fields if isinstance(f, Tensor))]

    def bucket(self) -> Hashable:
        """Returns all that the host reads of the inputs, and that a graph therefore fixes."""
        layouts = tuple((tensor.shape, tensor.dtype) for tensor in self.tensors())
        captions = self.captions
        return layouts, captions.counts, captions.most_per_image, captions.group_size

    def copied(self, device: torch.device) -> "Inputs":
        def copy(part: Tensor | PackedCaptions | RegionTexts | None) -> object:
            if isinstance(part, Tensor):
                return part.to(device, copy=True)
            if part is None:
                return None
            fields = {k: copy(v) for k, v in vars(part).items() if isinstance(v, Tensor)}
            return dataclasses.replace(part, **fields)  # type: ignore[arg-type]

        return Inputs._make(map(copy, self))


class Recorder:
    """Captures work on one GPU. The graphs share their memory, so none may leave a result in it."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    @staticmethod
    def suits(device: torch.device) -> bool:
        return device.type == "cuda"

    def capture(
        self, warm_up: Callable[[], object], work: Callable[[], None]
    ) -> Callable[[], None]:
        """Runs `warm_up`, so that all is compiled and loaded, and returns a replay of `work`."""
        graph, side = torch.cuda.CUDAGraph(), self._stream
        caller = torch.cuda.current_stream(self._device)
        # torch.cuda.graph does not go back to the caller's stream if the capture fails.
        with torch.cuda.device(self._device), torch.cuda.stream(caller):
            side.wait_stream(caller)
            try:
                with torch.random.fork_rng([self._device]), torch.cuda.stream(side):
                    warm_up()
            finally:
                caller.wait_stream(side)  # or it might reuse the inputs' memory while they are read
            gc.collect()  # freeing an older graph would end the capture
            # The threads that read ahead pin memory meanwhile, which the global mode forbids.
            with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
                work()
        return graph.replay


class GraphedLoss:
    """Sums the gradients of the cross-entropy, with one graph for each bucket of lengths.

    A batch is padded to its bucket even if it gets no graph, so that its dropout does not depend on
    which batches came before it.
    """

    def __init__(self, model: CaptioningModel, config: TrainingConfig) -> None:
        self._model, self._config = model, config
        self.captures = True  # whether a new bucket gets a graph
        self._parameters = {k: p for k, p in model.named_parameters() if p.requires_grad}
        sizes = [parameter.numel() for parameter in self._parameters.values()]
        self.gradients = model.embedding.weight.new_zeros(sum(sizes))  # of all, end to end
        pairs = zip(self.gradients.split(sizes), self._parameters.values(), strict=True)
        self._views = [gradient.view_as(parameter) for gradient, parameter in pairs]
        self._loss = self.gradients.new_zeros(())
        self._features: dict[Hashable, Tensor] = {}  # large, so the graphs share them
        self._graphs: dict[Hashable, tuple[Inputs, Callable[[], None]]] = {}

    @functools.cached_property
    def _recorder(self) -> Recorder:
        return Recorder(self.gradients.device)

    def zero_grad(self) -> None:
        self.gradients.zero_()
        for parameter, view in zip(self._parameters.values(), self._views, strict=True):
            parameter.grad = view

    def add(
        self,
        features: Tensor,
        captions: PackedCaptions,
        regions: RegionTexts | None,
        factor: Tensor,
    ) -> Tensor:
        """Adds the gradients of `factor` times the sum of the words' losses, and returns that sum.

        The captions and regions are on the host.
        """
        regions = None if regions is None else regions.bucketed()
        inputs = Inputs(features, captions.bucketed(), regions, factor)
        bucket, device = inputs.bucket(), self.gradients.device
        self._model.train()
        if self.captures and bucket not in self._graphs and len(self._graphs) < MAX_GRAPHS:
            self._capture(inputs.copied(device))
        if bucket in self._graphs:
            static, replay = self._graphs[bucket]
            for to, source in zip(static.tensors(), inputs.tensors(), strict=True):
                to.copy_(source, non_blocking=True)
            replay()
        else:
            self._accumulate(inputs.copied(device))
        return self._loss.clone()

    def _capture(self, static: Inputs) -> None:
        layout = static.features.shape, static.features.dtype
        static = static._replace(features=self._features.setdefault(layout, static.features))
        is_warm = False

        def warm_up() -> None:
            nonlocal is_warm
            self._differentiate(static)
            is_warm = True

        try:
            replay = self._recorder.capture(warm_up, lambda: self._accumulate(static))
        except RuntimeError as error:
            if is_out_of_memory(error):  # a warm-up needs as much again as the graphs hold
                logger.warning(f"Going on without CUDA graphs: {NO_ROOM}")
                self.captures = False
                self._graphs.clear()
                self._features.clear()
                return
            if not is_warm:  # so the step fails without graphs too
                raise
            first = error  # ending a failed capture raises again, and names no cause
            while isinstance(first.__context__, RuntimeError):
                first = first.__context__
            raise CaptureError(str(first).partition("\n")[0]) from error
        self._graphs[static.bucket()] = static, replay

    def _differentiate(self, inputs: Inputs) -> tuple[Tensor, tuple[Tensor, ...]]:
        # New leaves: autograd ties a parameter to the stream on which it was first used.
        leaves = {name: p.detach().requires_grad_() for name, p in self._parameters.items()}
        dtype, device = dtype_of(self._config.precision), self.gradients.device
        with torch.autocast(device.type, dtype, dtype != torch.float32, cache_enabled=False):
            loss = training_loss(self._model, *inputs[:3], self._config, leaves)
        return loss.detach(), torch.autograd.grad(loss, list(leaves.values()), inputs.factor)

    def _accumulate(self, inputs: Inputs) -> None:
        loss, gradients = self._differentiate(inputs)
        self._loss.copy_(loss)
        add_each(self._views, gradients)
