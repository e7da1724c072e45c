"""Windows over shuffled lines, with each line's features computed as for an independent record."""

import numpy as np

from bitfold.coding.engines.text.coding_loop import batch_by_length
from bitfold.coding.engines.text.features import Features, concatenate_features
from bitfold.file_io.datasets.corpus import Corpus
from bitfold.file_io.lines import build_line_corpus
from bitfold.training.data.text import TextData, sample_span

_SPAN_BYTES = 8192  # Lines are sampled from spans of this size.
_LINE_START_PROBABILITY = 0.25  # The fraction of windows that start at the start of a line.


class RecordsData(TextData):
    """`TextData` for files with one record per line. Line endings and blank lines are normalised.

    A window may span several lines. They are shuffled, so one line does not predict the next.
    """

    read_corpus = staticmethod(build_line_corpus)

    def sample_windows(
        self,
        corpus: Corpus,
        length: int,
        requested_count: int,
        generator: np.random.Generator,
        augment: bool,
    ) -> Features:
        lines: list[bytes] = []
        while sum(map(len, lines)) < requested_count * length:
            segments = sample_span(corpus, _SPAN_BYTES, generator).tobytes().split(b"\n")
            lines += [chunk + b"\n" for chunk in segments[1:-1] or [max(segments, key=len)]]

        parts, starts, offset = [], np.zeros(len(lines), np.int64), 0
        for indices, grid, positions in batch_by_length(lines):
            recorded = self.recorder.record_windows(grid, [0], len(grid))
            parts.append({name: array[positions] for name, array in recorded.items()})
            for index in indices:
                starts[index], offset = offset, offset + len(lines[index])
        order = generator.permutation(len(lines))
        stream = np.concatenate([starts[i] + np.arange(len(lines[i])) for i in order])
        line_starts = np.cumsum([len(lines[i]) for i in order])
        window_starts = np.where(
            generator.random(requested_count) < _LINE_START_PROBABILITY,
            generator.choice(line_starts, requested_count),
            np.arange(requested_count) * length,
        )
        windows = stream.take(window_starts[:, None] + np.arange(length), mode="wrap")
        return {name: array[windows] for name, array in concatenate_features(parts).items()}
