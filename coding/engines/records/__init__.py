"""The records model's engine: many short messages that each decode independently."""

from bitfold.coding.engines.records.engine import RecordsEngine

__all__ = ["RecordsEngine"]
