"""Finding, checking and reading checkpoints. No code from a checkpoint is ever run."""

from crossfeed.models.checkpoint.checkpoint import Checkpoint
from crossfeed.models.checkpoint.hub import Location, fetch_config, fetch_weights

__all__ = ["Checkpoint", "Location", "fetch_config", "fetch_weights"]
