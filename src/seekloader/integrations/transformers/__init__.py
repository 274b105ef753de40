"""transformers.Trainer with a seekloader.DataLoader. See docs/transformers.md."""

from seekloader.integrations.transformers.trainer import Trainer, TrainerMixin

__all__ = ["Trainer", "TrainerMixin"]
