"""The text model's batches, and the optimisers."""

import pytest
import torch
from support import generate_prose

from bitfold import configs
from bitfold.errors import ConfigError, InputError
from bitfold.models.base import Model
from bitfold.models.records import RecordsModel
from bitfold.models.text.config import LOW_LOGITS
from bitfold.models.text.model import TextModel
from bitfold.training.data.records import RecordsData
from bitfold.training.data.text import TextData

CLASS_PAIRS = [(TextData, TextModel), (RecordsData, RecordsModel)]


def create_data_and_model(data_class, model_class, path, text):
    path.write_bytes(text)
    data, model = data_class(str(path), None, 3, 16), model_class(32, 16, 100)
    data.attach_model(model)
    return data, model


def are_batches_equal(one, other):
    pairs = [(one.features[name], other.features[name]) for name in one.features]
    return all(torch.equal(*pair) for pair in [(one.symbols, other.symbols), *pairs])


@pytest.mark.parametrize("classes", CLASS_PAIRS)
def test_batch_depends_only_on_seed_and_index(classes, tmp_path):
    uninterrupted, resumed = (
        create_data_and_model(*classes, tmp_path / "text", generate_prose(20_000))[0]
        for _ in range(2)
    )
    for index in range(300):
        batch = uninterrupted.get_train_batch(0, index)
    assert are_batches_equal(batch, resumed.get_train_batch(0, 299))
    assert not are_batches_equal(batch, resumed.get_train_batch(1, 299))


@pytest.mark.parametrize("classes", CLASS_PAIRS)
@pytest.mark.parametrize("text", [b"ab", b"a\nb\n", b"x" * 9000, b"\r\n".join([b"line"] * 9)])
def test_edge_case_corpora_yield_valid_batches(classes, text, tmp_path):
    data, model = create_data_and_model(*classes, tmp_path / "text", text)
    for batch in [data.get_train_batch(0, 0), *data.iter_val_batches()]:
        assert model.loss(batch).bits.isfinite()


def test_blank_lines_and_crlf_do_not_change_record_batches(tmp_path):
    lines = generate_prose(5000).splitlines()
    clean, _ = create_data_and_model(*CLASS_PAIRS[1], tmp_path / "clean", b"\n".join(lines) + b"\n")
    irregular, _ = create_data_and_model(
        *CLASS_PAIRS[1], tmp_path / "untidy", b"\n" + b"\r\n\r\n".join(lines)
    )
    assert are_batches_equal(clean.get_train_batch(0, 0), irregular.get_train_batch(0, 0))
    with pytest.raises(InputError, match="empty"):
        create_data_and_model(*CLASS_PAIRS[1], tmp_path / "blank", b"\n\r\n\n")


def test_preview_is_sampled_from_the_model(tmp_path):
    data, model = create_data_and_model(*CLASS_PAIRS[0], tmp_path / "text", generate_prose(100))
    with torch.no_grad():
        model.head.bias[[4, LOW_LOGITS + 4 * 16 + 1]] = 50
    assert set(model.eval().previews(data.get_train_batch(0, 0))["sample"]) == {0x41}


def test_dropout_decreases_with_corpus_size(tmp_path):
    sizes = (10_000, 4_000_000, 18_000_000)
    datasets = [
        create_data_and_model(*CLASS_PAIRS[0], tmp_path / f"{size}", bytes(size))[0]
        for size in sizes
    ]
    small, medium, large = (data.get_model_arguments()["dropout"] for data in datasets)
    assert 0.5 == small > medium > large == 0


def test_text_data_rejects_other_models(tmp_path):
    data, _ = create_data_and_model(*CLASS_PAIRS[0], tmp_path / "text", generate_prose(100))
    with pytest.raises(ConfigError, match="text and records"):
        data.attach_model(Model())


def test_text_strong_is_a_wider_text_model():
    default, strong = (
        configs.compose("train", [f"experiment={name}", "data.train=x"])
        for name in ("text", "text_strong")
    )
    assert strong.model._target_ == default.model._target_
    assert strong.optimizer._target_ == default.optimizer._target_
    assert strong.model.hidden > default.model.hidden
