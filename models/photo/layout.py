"""Indices of the photo model's inputs and outputs. Kernels import this without torch."""

import itertools

from bitfold.common.validation import validate_integer
from bitfold.errors import ConfigError

CHANNELS = 3
FEATURES = 128  # The number of bytes that describe a pixel's neighborhood. The byte 128 is zero.
FEATURE_UNIT = 64  # The byte 128 + FEATURE_UNIT is the input 1.
ACTIVATION_LIMIT = 6.0  # Of hidden units, which therefore fit a byte at a fixed scale.

# A sample's head inputs, which are known once the earlier channels of its pixel are.
CONTEXT_FEATURES = 8  # The number of leading entries that the channel's head reads.
FITTED = 8  # The least-squares prediction.
NEIGHBOR_PREDICTION = 9  # The prediction of the most similar neighbor.
MEAN_ERROR = 10  # The neighbors' mean absolute error.
ERRORS = 11  # Two entries: a quarter of the errors of FITTED one and two channels back.
BIN_WIDTH = 13  # 2 * max_error + 1.
LOWER_EDGE = 14  # The lower edge of the sample's bin. Only training reads it.
VALUE = 15  # The decoded sample.
HEAD_INPUTS = 16  # The number of entries.

# A head's outputs, one of each per component. The last is centered on NEIGHBOR_PREDICTION.
COMPONENTS = 3
LOGITS, SHIFTS, LOG_SCALES, GAINS = 0, 3, 6, 9  # GAINS has two sets, one for each of ERRORS.
OUTPUTS = 16
LOG_SCALE_LIMIT = 7.0

PROBABILITY_FLOOR = 2.0**-21  # Added for each of the 256 values, so that none costs over 21 bits.
MAX_WIDTH, MAX_DEPTH = 1024, 8


def compute_layer_sizes(
    width: int, depth: int, head_width: int, adaptation_rate: float
) -> list[tuple[int, int]]:
    """Return (inputs, outputs) for each trunk layer of a `PhotoModel` with these arguments.

    Raises:
        ConfigError: An argument is outside its limits.
    """
    if type(adaptation_rate) not in (int, float) or not 0 <= adaptation_rate <= 1:
        raise ConfigError(f"model.adaptation_rate must be from 0 to 1, not {adaptation_rate!r}")
    validate_integer("model.width", width, 16, MAX_WIDTH, multiple_of=16)
    validate_integer("model.head_width", head_width, 16, MAX_WIDTH, multiple_of=16)
    validate_integer("model.depth", depth, 1, MAX_DEPTH)
    return list(itertools.pairwise([FEATURES, *[width] * depth, CHANNELS * head_width]))
