"""The network as float torch operations, for rate estimation."""

from typing import Any

import numpy as np
import torch

from bitfold.coding.engines.text.coding_loop import NetworkStep


def create_float_step_function(model: Any) -> NetworkStep:
    """Return a step function that holds a new LSTM state and uses the float weights of `model`."""
    lstm_state, device = None, model.cues.device

    @torch.inference_mode()
    def step_network(context_features: np.ndarray, ngrams: np.ndarray) -> np.ndarray:
        nonlocal lstm_state
        rows = (
            torch.from_numpy(indices)[None].to(device) for indices in (context_features, ngrams)
        )
        outputs, lstm_state = model(*rows, lstm_state)
        result: np.ndarray = outputs[0].numpy(force=True)
        return result

    return step_network
