"""One input through the Python API, in a process of its own. `end_to_end.py` runs this.

It is given a pickle of the model's path, a warm-up input, the input and the options, and overwrites
that with the times, the compressed size and what was decoded.
"""

import pickle
import sys
from functools import partial
from pathlib import Path

from timing import measure_best_time

import bitfold


def main(exchange: Path) -> None:
    """Load, code the warm-up input, and then time both ways."""
    model, warm_up, data, options = pickle.loads(exchange.read_bytes())
    codec = bitfold.load(model)
    compress, decompress = partial(codec.compress, **options), codec.decompress
    if isinstance(data, list):
        compress, decompress = codec.compress_records, codec.decompress_records
    decompress(compress(warm_up))
    blob, encode_seconds = measure_best_time(lambda: compress(data))
    restored, decode_seconds = measure_best_time(lambda: decompress(blob))
    size = sum(map(len, blob)) if isinstance(data, list) else len(blob)
    exchange.write_bytes(pickle.dumps((encode_seconds, decode_seconds, size, restored)))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
