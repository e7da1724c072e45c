import numpy as np
import pytest
import torch
from support import generate_photo

from bitfold.coding.codec import Codec
from bitfold.coding.store.model_file import ModelFile
from bitfold.models.base import Batch
from bitfold.models.hyperprior.model import HyperpriorModel


@pytest.fixture(scope="session")
def crops():
    return Batch(torch.from_numpy(np.stack([generate_photo(64, 64, seed) for seed in range(6)])))


@pytest.fixture(scope="session")
def make_model(crops):
    """Untrained, which is a fair codec already, and shaken so that every network has a say."""

    def create_value():
        torch.manual_seed(0)
        model = HyperpriorModel(width=8, analysis_width=4, synthesis_width=4, synthesis_depth=1)
        with torch.no_grad():
            for parameter in model.parameters():
                parameter += 0.01 * torch.randn_like(parameter)
        model.eval().prepare([crops])
        return model

    return create_value


@pytest.fixture(scope="session")
def codec(make_model):
    return Codec(ModelFile.from_model(make_model()), threads=1)
