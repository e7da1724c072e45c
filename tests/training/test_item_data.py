import numpy as np
import pytest
from PIL import Image
from support import generate_blobs, generate_photo

from bitfold.errors import InputError
from bitfold.file_io.datasets.items import binarize, read_items
from bitfold.training.data.items import ItemData


def save_array(directory, array, name="items.npy"):
    np.save(directory / name, array)
    return str(directory / name)


def test_unrelated_files_are_ignored(tmp_path):
    for index, pixels in enumerate(generate_blobs(5)):
        Image.fromarray(pixels).save(tmp_path / f"{index}.png")
    save_array(tmp_path, np.arange(5), "labels.npy")
    (tmp_path / "README").write_text("Five spots.")
    (tmp_path / ".DS_Store").write_bytes(bytes(9))
    data = ItemData(str(tmp_path))
    np.testing.assert_array_equal(data.items, generate_blobs(5))
    assert data.get_model_arguments() == {"item_shape": [8, 8], "alphabet_size": 256}


def test_image_beside_arrays_is_ignored(tmp_path):
    save_array(tmp_path, generate_blobs(5))
    Image.fromarray(generate_photo(9, 9)).save(tmp_path / "preview.png")
    np.testing.assert_array_equal(read_items(tmp_path), generate_blobs(5))


def test_tiles_are_cut_from_images_of_any_size(tmp_path):
    Image.fromarray(first := generate_photo(9, 13)).save(tmp_path / "a.png")
    Image.fromarray(gray := generate_photo(4, 4)[..., 0]).save(tmp_path / "b.png")
    Image.fromarray(generate_photo(3, 3)).save(tmp_path / "c.png")
    tiles = read_items(tmp_path, tile=4)
    assert tiles.shape == (7, 4, 4, 3)
    np.testing.assert_array_equal(tiles[5], first[4:8, 8:12])
    np.testing.assert_array_equal(tiles[6, ..., 2], gray)
    with pytest.raises(InputError, match="expected the size"):
        read_items(tmp_path)


def test_held_out_items_never_reach_training(tmp_path):
    data = ItemData(save_array(tmp_path, np.arange(200, dtype=np.uint8).reshape(-1, 1)))
    val_items = {int(item) for batch in data.iter_val_batches() for item in batch.symbols}
    batches = [data.get_train_batch(seed, index) for seed in range(4) for index in range(4)]
    train_items = {int(item) for batch in [*batches, *data.iter_epoch()] for item in batch.symbols}
    assert len(val_items) == 10
    assert train_items == set(range(200)) - val_items


def test_binarization_is_resampled_in_training_and_fixed_in_validation(tmp_path):
    items = np.tile(np.array([0, 51, 255], np.uint8), (4000, 1))
    np.testing.assert_allclose(binarize(items).mean(0), [0, 0.2, 1], rtol=0.1)
    np.testing.assert_array_equal(binarize(items), binarize(items))
    data = ItemData(save_array(tmp_path, items), binarize=True)
    assert data.alphabet_size == 2
    assert not data.get_train_batch(0, 0).symbols.equal(data.get_train_batch(0, 1).symbols)
    assert next(data.iter_val_batches()).symbols.equal(next(data.iter_val_batches()).symbols)


def test_unsupported_data_is_rejected(tmp_path):
    stack = save_array(tmp_path, generate_blobs(9), "stack.npy")
    for arguments, message in [
        ({"train": save_array(tmp_path, np.arange(9), "labels.npy")}, "expected a stack"),
        ({"train": save_array(tmp_path, generate_blobs(0), "none.npy")}, "no items"),
        ({"train": save_array(tmp_path, generate_blobs(1), "one.npy")}, "too short"),
        (
            {"train": save_array(tmp_path, -generate_blobs(9).astype(int), "signed.npy")},
            "found -25",
        ),
        ({"train": stack, "alphabet_size": 16}, "0 to 15"),
        (
            {"train": stack, "val": save_array(tmp_path, generate_blobs(9, side=6))},
            "8×8.*found 6×6",
        ),
    ]:
        with pytest.raises(InputError, match=message):
            ItemData(**arguments)
