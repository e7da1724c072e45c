"""A large alphabet or state count shortens a full block, as the format specifies."""

import pytest

from bitfold.coding.store.model_file import ModelFile
from bitfold.models.hmm import HiddenMarkovModel


def test_a_large_alphabet_shortens_a_markov_block(fit):
    engine = ModelFile.from_model(fit([0, 1], 1 << 16, order=0)).create_engine("cpu")
    assert engine.get_max_block_rows(()) == 2**35 // 2**16


@pytest.mark.parametrize(
    ("state_count", "alphabet_size", "expected"),
    [(64, 4, 2**26 // 64), (8, 4096, 2**37 // (8 * 4104))],
)
def test_many_states_shorten_a_hidden_markov_block(state_count, alphabet_size, expected):
    model = HiddenMarkovModel(state_count, alphabet_size, "sequence")
    assert ModelFile.from_model(model).create_engine("cpu").get_max_block_rows(()) == expected
