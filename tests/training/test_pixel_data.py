"""Crops and pixels to train on."""

import numpy as np
import pytest
import torch
from PIL import Image
from support import generate_photo

from bitfold.errors import InputError
from bitfold.training.data.photos import PhotoCrops
from bitfold.training.data.pixels import POOL_BATCH_COUNT, Pixels, augment_image


@pytest.fixture
def image_directory(tmp_path):
    for seed, mode in enumerate(["RGB", "L", "P", "RGBA"]):
        Image.fromarray(generate_photo(9 + 9 * seed, 30, seed)).convert(mode).save(
            tmp_path / f"{seed}.png"
        )
    (tmp_path / "LICENSE").write_text("Not an image.")
    return tmp_path


def test_crops_come_from_images_of_any_size_and_mode(image_directory):
    data = PhotoCrops(str(image_directory), crop=20, batch_size=16)
    assert data.get_train_batch(0, 0).symbols.shape == (16, 20, 20, 3)
    assert len(data.val) == 1
    assert not set(data.val.files) & set(data.train.files)


def test_error_names_a_non_image_file(image_directory):
    with pytest.raises(InputError, match="LICENSE: it is not an image"):
        PhotoCrops(str(image_directory / "LICENSE"))


def test_damaged_file_is_skipped_with_one_warning(image_directory, caplog):
    corrupted = PhotoCrops(str(image_directory)).train.files[-1]
    corrupted.write_bytes(corrupted.read_bytes()[:60])
    assert (
        len(PhotoCrops(str(image_directory), crop=8, batch_size=32).get_train_batch(0, 0).symbols)
        == 32
    )
    assert caplog.text.count(f"skipping {corrupted}") == 1


def test_batch_depends_only_on_seed_and_index(image_directory):
    first, second = (Pixels(str(image_directory), crop=16, batch_size=8) for _ in range(2))
    first.get_train_batch(0, 0)
    expected, actual = (data.get_train_batch(0, POOL_BATCH_COUNT + 3) for data in (first, second))
    assert all(
        torch.equal(expected.features[name], actual.features[name]) for name in actual.features
    )
    assert not torch.equal(second.get_train_batch(1, POOL_BATCH_COUNT + 3).symbols, actual.symbols)


def test_augmentation_returns_images_and_can_be_disabled():
    image, generator = generate_photo(15, 15), np.random.default_rng(0)
    results = [augment_image(image, generator, 4) for _ in range(100)]
    assert {(x.shape, x.dtype.name) for x in results} == {((15, 15, c), "uint8") for c in (1, 3)}
    assert augment_image(image, generator, 0) is image
