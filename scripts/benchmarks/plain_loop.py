"""What users write without bitfold: float PyTorch stepping, with constriction's range coder.

Its files decode only where float arithmetic gives the very same bits.
"""

import constriction
import numpy as np
import torch

from bitfold.evaluation.baselines import BaselineCodec
from bitfold.models.autoregressive import AutoregressiveModel

_CATEGORICAL = constriction.stream.model.Categorical(perfect=False)


def build_plain_loop(model: AutoregressiveModel, lanes: int) -> BaselineCodec:
    """With one lane it is the textbook loop over symbols. A file is a length, then the words."""

    @torch.inference_mode()
    def code_lanes(symbols: np.ndarray, coder: object) -> None:
        previous, state = torch.full((lanes,), model.start_symbol), None
        for column in symbols:
            logits, state = model.step(previous, state)
            probabilities = logits.softmax(-1).numpy()
            if isinstance(coder, constriction.stream.queue.RangeEncoder):
                coder.encode(column, _CATEGORICAL, probabilities)
            else:
                column[:] = coder.decode(_CATEGORICAL, probabilities)
            previous = torch.from_numpy(column).long()

    def encode(data: bytes) -> bytes:
        padded = np.frombuffer(data + b" " * (-len(data) % lanes), np.uint8)
        encoder = constriction.stream.queue.RangeEncoder()
        code_lanes(padded.reshape(lanes, -1).T.astype(np.int32, order="C"), encoder)
        return np.r_[np.uint32(len(data)), encoder.get_compressed()].tobytes()

    def decode(blob: bytes) -> bytes:
        words = np.frombuffer(blob, np.uint32)
        size = int(words[0])
        symbols = np.empty((-(-size // lanes), lanes), np.int32)
        code_lanes(symbols, constriction.stream.queue.RangeDecoder(words[1:].copy()))
        return symbols.T.astype(np.uint8).tobytes()[:size]

    name = "plain loop, a symbol at a time" if lanes == 1 else f"plain loop, {lanes} lanes"
    return BaselineCodec(name, encode, decode)
