"""Other tools' checkpoints, read and written. The modules here are private; these names are not."""

from .checkpoint import load, open_checkpoint
from .errors import CheckpointError
from .model import load_model
from .saving import save

__all__ = ["CheckpointError", "load", "load_model", "open_checkpoint", "save"]
