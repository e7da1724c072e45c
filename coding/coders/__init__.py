"""The entropy coders that any autoregressive model can use, by name."""

from collections.abc import Callable
from functools import partial

from bitfold.coding.coders import prefix_codes, stream_codes
from bitfold.coding.coders.base import Coder, Encoder

# This coder has one stream per lane, so it is not a `Coder`: see `engines/parallel`.
PARALLEL_ANS = "parallel_ans"

# A symbol code must code each symbol in one step: coding digits would round up each digit's length.
SYMBOL_CODES = {
    "huffman": prefix_codes.compute_huffman_lengths,
    "shannon": prefix_codes.compute_shannon_lengths,
}

ENCODERS: dict[str, Callable[[], Encoder]] = {
    "range": stream_codes.RangeEncoder,
    "ans": stream_codes.AnsEncoder,
    **{
        name: partial(prefix_codes.PrefixEncoder, lengths) for name, lengths in SYMBOL_CODES.items()
    },
}
DECODERS: dict[str, Callable[[bytes], Coder]] = {
    "range": stream_codes.create_range_decoder,
    "ans": stream_codes.create_ans_decoder,
    **{
        name: partial(prefix_codes.PrefixDecoder, lengths) for name, lengths in SYMBOL_CODES.items()
    },
}
