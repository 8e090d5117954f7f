"""The old names of `settings`, until their callers have switched."""

from domainbed_ext.training.speed.settings import SpeedSettingFailed as PathFailed
from domainbed_ext.training.speed.settings import SpeedSettings as SpeedPath
from domainbed_ext.training.speed.settings import candidates, steps_in_batches
from domainbed_ext.training.speed.settings import fallback_after as after
from domainbed_ext.training.speed.settings import without_autotuning as untried

__all__ = ["PathFailed", "SpeedPath", "after", "candidates", "steps_in_batches", "untried"]
