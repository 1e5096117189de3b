"""Takes training steps with a run's networks and their optimizer."""

import numpy as np
import torch
from torch import Tensor, nn

from gridlstm._diagnostics import dtype_of, matmul_precision
from gridlstm.captioning import distributed
from gridlstm.captioning.backbone.features import Backbone
from gridlstm.captioning.backbone.network import PIXELS
from gridlstm.captioning.data.dataset import Data
from gridlstm.captioning.progress import logger
from gridlstm.captioning.runs.run import Run
from gridlstm.captioning.runs.weights import FINETUNED_PREFIX, add_prefix, select_prefix
from gridlstm.captioning.training import graphs, optimization
from gridlstm.captioning.training.batches import Batch, Batches
from gridlstm.captioning.training.finetuning import open_backbone
from gridlstm.captioning.training.objectives import Objective
from gridlstm.models import CaptioningModel


class Learner:
    """Holds the networks and their optimizer: all that a step changes, and a checkpoint stores."""

    def __init__(
        self,
        run: Run,
        data: Data,
        batches: Batches,
        model: CaptioningModel,
        tuned: dict[str, Tensor],
    ) -> None:
        """Builds the optimizer. `tuned` holds any weights of a backbone that was fine-tuned."""
        self.model, self._device = model, model.embedding.weight.device
        self._config = config = run.recipe.training
        self._steps_per_epoch = batches.steps_per_epoch
        self.optimizer = optimization.make_optimizer(model.parameters(), config)
        self.scaler = torch.amp.GradScaler(self._device.type, enabled=config.precision == "float16")

        self._backbone, self._tunable, self._is_tuned = None, list[nn.Parameter](), bool(tuned)
        if run.backbone and run.backbone.name == PIXELS and config.finetunes(config.epochs):
            logger.warning(f"The backbone {PIXELS} has no weights, so nothing will be fine-tuned")
        elif tuned or config.finetunes(config.epochs):
            self._backbone, self._tunable = open_backbone(run, data, self._device, tuned)
            self.optimizer.add_param_group({"params": self._tunable})
        network = self._backbone.module if self._backbone else None
        self._objective = Objective(model, network, run.recipe, batches.corpus)
        self._replica: nn.Module = self._objective
        self._graphed: graphs.GraphedLoss | None = None
        if graphs.use_cuda_graphs(config, self._device, epoch=1):
            self._graphed = graphs.GraphedLoss(model, config)

    @property
    def tuned_backbone(self) -> Backbone | None:
        """Returns the backbone, once the stored features are no longer the ones that it gives."""
        return self._backbone if self._is_tuned else None

    @property
    def is_tunable(self) -> bool:
        return bool(self._tunable)

    def begin_epoch(self, epoch: int, finetunes: bool = False) -> None:
        trainable_set_changes = any(
            parameter.requires_grad != finetunes for parameter in self._tunable
        )
        self._is_tuned |= finetunes
        for parameter in self._tunable:
            parameter.requires_grad_(finetunes)
        if self._replica is self._objective or trainable_set_changes:
            self._replica = distributed.replicate(self._objective)
        if self._graphed and (
            self._is_tuned or not graphs.use_cuda_graphs(self._config, self._device, epoch)
        ):
            logger.info(
                f"From epoch {epoch} on, there are no CUDA graphs: they serve plain cross-entropy"
            )
            self._graphed = None

    def accumulate(self, batch: Batch, epoch: int, step: int) -> tuple[Tensor, float]:
        """Computes the batch's gradients. Returns this process's share of the loss and reward."""
        self._seed(epoch, step)
        with matmul_precision(self._config.precision):
            loss_and_reward = (
                self._accumulate_graphed(self._graphed, batch)
                if self._graphed
                else self._accumulate_eager(batch, epoch)
            )
        self.scaler.unscale_(self.optimizer)
        return loss_and_reward

    def _accumulate_graphed(
        self, graphed: graphs.GraphedLoss, batch: Batch
    ) -> tuple[Tensor, float]:
        graphed.zero_grad()
        total_loss = torch.zeros((), device=self._device)
        for part in batch:
            factor = self.scaler.scale(torch.full_like(total_loss, part.per_word))
            total_loss += (
                graphed.add(part.inputs, part.captions, part.regions, factor) * part.per_word
            )
        distributed.all_reduce_sum(graphed.gradients)
        return total_loss, 0.0

    def _accumulate_eager(self, batch: Batch, epoch: int) -> tuple[Tensor, float]:
        self.optimizer.zero_grad()
        dtype = dtype_of(self._config.precision)
        total_loss, total_reward = torch.zeros((), device=self._device), 0.0
        for part in batch:
            with distributed.no_sync(self._replica, part is not batch[-1]):
                with torch.autocast(self._device.type, dtype, enabled=dtype != torch.float32):
                    loss, reward = self._replica(part.to(self._device), epoch, self._is_tuned)
                # The replicas take the mean of their gradients, and shares must be summed.
                self.scaler.scale(loss * distributed.world_size()).backward()
            total_loss += loss.detach()
            total_reward += reward
        return total_loss, total_reward

    def update(self, step: int) -> float:
        """Applies the gradients, and returns the captioner's learning rate at this overall step."""
        config, total_steps = self._config, self._config.epochs * self._steps_per_epoch
        rates = (
            optimization.learning_rate(config, step, total_steps),
            config.finetune_learning_rate * optimization.rate_factor(config, step, total_steps),
        )
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        optimization.clip_gradients([*self.model.parameters(), *self._tunable], config)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        return rates[0]

    def _seed(self, epoch: int, step: int) -> None:
        """Seeds dropout and sampling from the step, so that no generator's state is stored."""
        entropy = [self._config.seed, epoch, step, distributed.rank()]
        seed = int(np.random.SeedSequence(entropy).generate_state(1, np.uint64)[0])
        # Not torch.manual_seed, which would walk the stack and visit every kind of device.
        if self._device.type == "cuda":
            torch.cuda.default_generators[self._device.index].manual_seed(seed)
        elif self._device.type == "cpu":
            torch.default_generator.manual_seed(seed)
        else:
            torch.manual_seed(seed)

    def weights(self) -> dict[str, Tensor]:
        """Returns the tensors that captioning needs."""
        return self.model.state_dict() | self._backbone_weights()

    def state(self) -> dict[str, Tensor]:
        """Returns the tensors that resuming needs."""
        state = add_prefix("model.", self.model.state_dict()) | self._backbone_weights()
        for prefix, module in self._modules_by_prefix().items():
            state |= add_prefix(prefix, optimization.optimizer_tensors(module, self.optimizer))
        return state

    def load_optimizer(self, state: dict[str, Tensor]) -> None:
        for prefix, module in self._modules_by_prefix().items():
            optimization.load_optimizer_tensors(
                module, self.optimizer, select_prefix(prefix, state)
            )

    def _backbone_weights(self) -> dict[str, Tensor]:
        backbone = self.tuned_backbone
        return add_prefix(FINETUNED_PREFIX, backbone.module.state_dict()) if backbone else {}

    def _modules_by_prefix(self) -> dict[str, nn.Module]:
        tuned = {"backbone_optimizer.": self._backbone.module} if self._backbone else {}
        return {"optimizer.": self.model, **tuned}
