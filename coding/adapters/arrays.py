"""The input adapters of models that code integer arrays."""

from dataclasses import replace
from typing import Any

import numpy as np

from bitfold.coding.adapters.base import InputAdapter
from bitfold.coding.adapters.inputs import to_array
from bitfold.coding.engine import Options
from bitfold.errors import InputError
from bitfold.file_io.content import Content, validate_alphabet


class ArrayAdapter(InputAdapter):
    """Takes an array of integers in the model's alphabet, in a shape that the engine accepts."""

    def convert_input(self, data: Any) -> Content:
        if isinstance(data, bytes | bytearray | str):
            raise InputError(f"expected an integer array, and found {type(data).__name__}")
        return data if isinstance(data, Content) else Content(to_array(data))

    def reshape_to_rows(self, symbols: np.ndarray) -> np.ndarray:
        layout = self._engine.get_layout(symbols.shape)  # First, since it does not read the data.
        validate_alphabet(symbols, self._engine.alphabet_size)
        return symbols.reshape(layout)


class SequenceAdapter(ArrayAdapter):
    """Takes an array of any shape, in raster order."""

    stacks_directories = True
    report = "sequences"
    report_inputs = frozenset({"synthetic"})


class ItemsAdapter(ArrayAdapter):
    """Takes one item or a stack of items of one shape, with one row of `given` for each."""

    stacks_directories = True
    reads_image_files = True
    expands_palettes = True  # Training reads them that way.
    report = "items"
    report_inputs = frozenset({"binarize", "tile"})
    warm_up_rows = 2

    def reshape_side_information(self, options: Options, shape: tuple[int, ...]) -> Options:
        if options.given is None:
            return options
        layout = self._engine.get_layout(shape)
        side_information = options.given[None] if shape == layout[1:] else options.given
        if side_information.shape[:1] != layout[:1]:
            raise InputError(
                f"expected one row of given for each of {layout[0]} items, and found the shape "
                f"{options.given.shape}"
            )
        return replace(options, given=side_information)

    def slice_side_information(self, options: Options, first_row: int, row_count: int) -> Options:
        if options.given is None:
            return options
        return replace(options, given=options.given[first_row : first_row + row_count])


class ImageAdapter(ArrayAdapter):
    """Takes one image of any size."""

    reads_image_files = True
    stores_other_files = True
    report = "photos"
    report_inputs = frozenset({"max_error", "quality", "psnr"})
    warm_up_rows = 16
