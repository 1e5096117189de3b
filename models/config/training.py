"""How a model is trained."""

import dataclasses

from gridlstm.models.config.checks import at_least, fraction, one_of


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    epochs: int = 20
    seed: int = 0
    batch_images: int = 10  # each with all of its captions
    optimizer: str = "rmsprop"
    learning_rate: float = 1e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    clip_norm: float = 0.0  # of all gradients together; 0 turns it off
    clip_value: float = 0.0  # of each gradient's elements; 0 turns it off
    label_smoothing: float = 0.0
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    patience: int = 0  # stop after this many epochs without a better validation CIDEr; 0 never
    finetune_from_epoch: int = 0  # the first epoch that trains the backbone too; 0 for none
    finetune_learning_rate: float = 1e-5

    def __post_init__(self) -> None:
        at_least(self, 1, "epochs", "batch_images")
        at_least(self, 0, "seed", "learning_rate", "warmup_steps", "weight_decay", "clip_norm")
        one_of(self, "optimizer", ("rmsprop", "adam"))
        one_of(self, "schedule", ("constant", "cosine"))
        at_least(self, 0, "clip_value", "patience", "finetune_from_epoch", "finetune_learning_rate")
        fraction(self, "label_smoothing", "adam_beta1", "adam_beta2")
        if self.seed >= 2**63:
            raise ValueError(f"seed must be below 2^63; got {self.seed}")
