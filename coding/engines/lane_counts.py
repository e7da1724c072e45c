"""Reading and validating the lane counts that a payload starts with."""

import io
import math

from bitfold.coding.coders.lanes import MAX_STEP_RATIO
from bitfold.coding.container.fields import Cursor
from bitfold.errors import DamagedFileError


def read_lane_count(
    payload: bytes, size: int, default_count: int, maximum: int
) -> tuple[int, bytes]:
    """Return the lane count at the start of `payload`, and the remaining bytes.

    Args:
        payload: A block's payload.
        size: The block's symbol count.
        default_count: The encoder's default. A count far below it would decode too slowly.
        maximum: The model's limit.

    Raises:
        DamagedFileError: The count is missing or out of range.
    """
    return read_count(
        payload, "lanes", math.ceil(default_count / MAX_STEP_RATIO), min(size, maximum)
    )


def read_count(payload: bytes, description: str, minimum: int, maximum: int) -> tuple[int, bytes]:
    """Return the varint at the start of `payload`, and the remaining bytes.

    Raises:
        DamagedFileError: It is missing, or outside [minimum, maximum]. The message calls it
            `description`.
    """
    cursor = Cursor(io.BytesIO(payload))
    try:
        count = cursor.read_varint()
    except DamagedFileError as error:
        raise DamagedFileError(f"it lacks its number of {description}") from error
    if not minimum <= count <= maximum:
        raise DamagedFileError(
            f"it has {count:,} {description}, and the model takes {minimum:,} to {maximum:,}"
        )
    return count, payload[cursor.position :]
