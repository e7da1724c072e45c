import pytest
import torch
from torch.utils.data import IterableDataset, TensorDataset

from bitfold.errors import InputError
from bitfold.training.data.datasets import DatasetData

NUMBERS = torch.arange(40)


class CountingDataset(IterableDataset):
    def __iter__(self):
        return ((number.repeat(3), -number) for number in NUMBERS)


@pytest.mark.parametrize(
    "dataset", [TensorDataset(NUMBERS[:, None].repeat(1, 3), -NUMBERS), CountingDataset()]
)
def test_epoch_has_each_training_item_once_and_no_validation_item(dataset):
    data = DatasetData(dataset, None, batch_size=19, given=True)
    batches = [data.get_train_batch(seed=3, index=index) for index in range(2)] + [
        *data.iter_val_batches()
    ]
    assert sorted(torch.cat([batch.symbols[:, 0] for batch in batches])) == list(NUMBERS)
    assert all(torch.equal(batch.given, -batch.symbols[:, 0]) for batch in batches)
    assert data.train_symbol_count == 38 * 3


@pytest.mark.parametrize(
    ("items", "cause"),
    [([torch.rand(3)] * 4, "must be integers"), ([], "empty"), (["a"] * 4, "integer arrays")],
)
def test_unsupported_items_are_rejected(items, cause):
    with pytest.raises(InputError, match=cause):
        DatasetData(items, None, batch_size=2, given=False)
