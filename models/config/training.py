"""Configures how a model is trained."""

import dataclasses

from gridlstm.models.config.checks import at_least, fraction, one_of


@dataclasses.dataclass(frozen=True)
class TrainingConfig:
    """Sets how a model is trained. docs/training.md explains each field. Epochs count from 1.

    Example:
        >>> from gridlstm.models import TrainingConfig
        >>> config = TrainingConfig(epochs=3, finetune_from_epoch=3)
        >>> config.finetunes(2), config.finetunes(3)
        (False, True)
    """

    epochs: int = 20
    min_updates: int = 0  # no plateau comes sooner, and epochs that are not given are raised to it
    seed: int = 0
    batch_images: int = 10  # of one update, over all processes; each with all of its captions
    optimizer: str = "rmsprop"
    learning_rate: float = 1e-4
    schedule: str = "constant"
    warmup_steps: int = 0
    weight_decay: float = 0.0
    clip_norm: float = 0.0  # of all gradients together; 0 turns it off
    clip_value: float = 0.0  # of each gradient's elements; 0 turns it off
    label_smoothing: float = 0.0
    sentinel_balance: float = 0.0  # the weight of the loss that keeps a visual sentinel in use
    adam_beta1: float = 0.9
    adam_beta2: float = 0.999
    patience: int = 0  # stop after this many epochs without a better validation CIDEr; 0 never
    finetune_from_epoch: int = 0  # the first epoch that trains the backbone too; 0 for none
    finetune_learning_rate: float = 1e-5
    finetune_augment: bool = True  # by random crops
    decay_epochs: int = 3  # the "step" schedule multiplies the rate by decay_factor this often
    decay_factor: float = 0.8
    precision: str = "float32"  # the trainer replaces "auto" with what suits its backend
    micro_batches: int = 1  # each process accumulates its share of a batch over this many passes
    scheduled_sampling: float = 0.0  # the highest chance that an input is the model's own word
    scheduled_sampling_rise: float = 0.05  # of that chance, in each epoch after the first
    self_critical_from_epoch: int = 0  # the first epoch that trains on CIDEr; 0 for none
    self_critical_learning_rate: float = 5e-5
    self_critical_samples: int = 5  # of each image
    self_critical_baseline: str = "greedy"
    self_critical_temperature: float = 1.0  # of the policy that is sampled from and trained
    save_minutes: float = 10.0  # between checkpoints within an epoch; 0 for none
    reader_threads: int = 4
    cuda_graphs: bool = False  # on a GPU, replay the steps of plain cross-entropy

    def __post_init__(self) -> None:
        at_least(self, 1, "epochs", "batch_images", "micro_batches", "decay_epochs")
        at_least(self, 1, "reader_threads")
        at_least(self, 0, "min_updates", "sentinel_balance")
        at_least(self, 0, "seed", "learning_rate", "warmup_steps", "weight_decay", "clip_norm")
        at_least(self, 0, "clip_value", "patience", "finetune_from_epoch", "finetune_learning_rate")
        at_least(self, 0, "self_critical_from_epoch", "self_critical_learning_rate", "save_minutes")
        fraction(self, "label_smoothing", "adam_beta1", "adam_beta2", "decay_factor")
        fraction(self, "scheduled_sampling", "scheduled_sampling_rise")
        one_of(self, "optimizer", ("rmsprop", "adam"))
        one_of(self, "schedule", ("constant", "cosine", "linear", "step"))
        one_of(self, "precision", ("auto", "float32", "tf32", "bfloat16", "float16"))
        one_of(self, "self_critical_baseline", ("greedy", "others"))
        at_least(self, 2 if self.self_critical_baseline == "others" else 1, "self_critical_samples")
        at_least(self, 0.01, "self_critical_temperature")
        if self.seed >= 2**63:
            raise ValueError(f"seed must be below 2^63; got {self.seed}")

    def least_epochs(self, training_images: int) -> int:
        """Counts the epochs that it takes to make `min_updates` updates.

        Args:
            training_images: the number of images in the training split.
        """
        updates_an_epoch = -(-training_images // self.batch_images)
        return -(-self.min_updates // updates_an_epoch)

    def finetunes(self, epoch: int) -> bool:
        return 0 < self.finetune_from_epoch <= epoch

    def is_self_critical(self, epoch: int) -> bool:
        return 0 < self.self_critical_from_epoch <= epoch

    def sampling_chance(self, epoch: int) -> float:
        return min(self.scheduled_sampling, self.scheduled_sampling_rise * (epoch - 1))
