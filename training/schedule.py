"""The progress of a run, and the learning rate and KL weight schedules that depend on it."""

import math
import re
from dataclasses import dataclass

from bitfold.errors import ConfigError

_MAX_VALIDATION_COUNT = 20
_STEPS_PER_VALIDATION = 10


@dataclass(frozen=True)
class Schedule:
    """The `schedule` config. `warmup`, `hold` and `kl_warmup` are fractions of the run.

    Attributes:
        warmup: The fraction over which the learning rate increases to its peak.
        hold: The fraction after which the learning rate decays linearly.
        final: The final learning rate divided by the peak.
        kl_warmup: The fraction over which the KL weight increases from 0 to 1.
        max_passes: The maximum number of epochs, or None. It ends a run on a small data set, fully
            annealed, before it overfits.
        validations: The number of validations, or None to derive it from the step count.

    Raises:
        ConfigError: If a fraction is outside [0, 1], or a count is not positive.
    """

    warmup: float
    hold: float
    final: float
    kl_warmup: float
    max_passes: float | None
    validations: int | None

    def __post_init__(self) -> None:
        for name in ("warmup", "hold", "final", "kl_warmup"):
            if not 0 <= getattr(self, name) <= 1:
                raise ConfigError(f"schedule.{name} must be from 0 to 1, not {getattr(self, name)}")
        for name in ("validations", "max_passes"):
            if getattr(self, name) is not None and not getattr(self, name) > 0:
                raise ConfigError(f"schedule.{name} must be above zero, not {getattr(self, name)}")

    def compute_validation_count(self, step_count: float) -> int:
        """Return the number of validations in a run of `step_count` steps.

        The default is lower for a short run, in which writing checkpoints would dominate the time.
        """
        validation_count = round(step_count) // _STEPS_PER_VALIDATION
        return self.validations or min(max(validation_count, 1), _MAX_VALIDATION_COUNT)

    def compute_lr_factor(self, progress: float) -> float:
        """Return the learning rate divided by its peak, at `progress` in [0, 1].

        The warmup starts at 0.05, so that the first step updates the weights.
        """
        warmup_factor = min(1, 0.05 + progress / self.warmup) if self.warmup else 1
        decay_fraction = (progress - self.hold) / (1 - self.hold) if progress > self.hold else 0
        return warmup_factor * (1 - decay_fraction * (1 - self.final))

    def compute_kl_weight(self, progress: float) -> float:
        """Return the weight of a latent model's KL term, at `progress` in [0, 1]."""
        return min(1, progress / self.kl_warmup) if self.kl_warmup else 1


@dataclass
class Progress:
    """The limits of a run, each None if unset, and its counters. Any limit ends the run."""

    max_steps: int | None
    max_seconds: float | None
    max_symbols: float | None
    steps: int = 0
    seconds: float = 0.0
    symbols: int = 0

    @property
    def fraction(self) -> float:
        """The completed fraction in [0, 1]. With `max_steps` it is independent of time."""
        limit = self.max_steps or self.max_seconds or math.inf
        elapsed = self.steps if self.max_steps else self.seconds
        return min(1, max(elapsed / limit, self.symbols / (self.max_symbols or math.inf)))

    @property
    def reached_limit(self) -> str | None:
        """The config key of the limit that has been reached, or None."""
        if self.max_steps and self.steps >= self.max_steps:
            return "trainer.max_steps"
        if self.max_symbols and self.symbols >= self.max_symbols:
            return "schedule.max_passes"
        if self.max_seconds and self.seconds >= self.max_seconds:
            return "trainer.max_time"
        return None


def parse_duration(text: object) -> float:
    """Convert `text`, in Lightning's `DD:HH:MM:SS` format, to seconds.

    Raises:
        ConfigError: If `text` has another format, or the duration is zero.
    """
    match = re.fullmatch(r"(\d+):(\d+):(\d+):(\d+)", str(text))
    if match is None or not any(map(int, match.groups())):
        raise ConfigError(f"trainer.max_time must be DD:HH:MM:SS and above zero, not {text}")
    days, hours, minutes, seconds = map(int, match.groups())
    return ((days * 24 + hours) * 60 + minutes) * 60 + seconds
