"""Input adapters: what a family takes as input, and how that input becomes blocks."""

from bitfold.coding.adapters.arrays import ImageAdapter, ItemsAdapter, SequenceAdapter
from bitfold.coding.adapters.base import InputAdapter
from bitfold.coding.adapters.byte_streams import BytesAdapter, RecordsAdapter
from bitfold.coding.engine import Engine

__all__ = [
    "BytesAdapter",
    "ImageAdapter",
    "InputAdapter",
    "ItemsAdapter",
    "RecordsAdapter",
    "SequenceAdapter",
    "create_domain_adapter",
]


def create_domain_adapter(engine: Engine) -> InputAdapter:
    """Return the adapter that the `domain` argument of the model of `engine` selects."""
    return BytesAdapter(engine) if engine.domain == "bytes" else SequenceAdapter(engine)
