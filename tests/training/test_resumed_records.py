"""Records still decode after a resumed run replaces their model."""

import pickle
import shutil

import pytest
from support import build_train_arguments, generate_prose

import bitfold
from bitfold import train
from bitfold.errors import DamagedFileError, ModelError


def test_records_from_before_a_resume_still_decode(tmp_path, capsys):
    (corpus := tmp_path / "corpus.txt").write_bytes(generate_prose(3000))
    run_directory, records = (
        tmp_path / "run",
        [*generate_prose(200, seed=1).splitlines(), b"", b"\xff"],
    )
    arguments = build_train_arguments("records", corpus, run_directory, f"resume={run_directory}")
    assert train.main([*arguments, "trainer.max_steps=2"]) == 0
    old_codec = bitfold.load(run_directory)
    old_blobs = old_codec.compress_records(records)
    unchecked_blobs = old_codec.compress_records(records, check=False)

    assert train.main([*arguments, "trainer.max_steps=8"]) == 0
    retained_path = run_directory / f"model-{old_codec.file.identity.hex()}.safetensors"
    assert retained_path.name in capsys.readouterr().err
    (tmp_path / "link.safetensors").symlink_to("run/model.safetensors")
    names = ("run", "run/model.safetensors", "run/checkpoints/best.ckpt", "link.safetensors")
    codecs = [bitfold.load(tmp_path / name) for name in names]
    for codec in (*codecs, pickle.loads(pickle.dumps(codecs[0]))):
        for method in (codec.compress_records, codec.decompress_records):
            with pytest.raises(ModelError, match=r"check=False .* load .*model-\w+\.safetensors"):
                method(unchecked_blobs, check=False)
        assert codec.file.identity != old_codec.file.identity
        pairs = zip(old_blobs, codec.compress_records(records), strict=True)
        decoded = codec.decompress_records([blob for pair in pairs for blob in pair])
        assert decoded[::2] == decoded[1::2] == records
    with pytest.raises(DamagedFileError, match="record 1 "):
        codec.decompress_records([old_blobs[0], b"\x01" + old_blobs[1]])

    for codec in (old_codec, bitfold.load(retained_path)):
        assert codec.decompress_records(unchecked_blobs, check=False) == records
    codec = bitfold.load(shutil.copy(run_directory / "model.safetensors", run_directory / "v2"))
    new_blobs = codec.compress_records(records, check=False)
    assert codec.decompress_records(new_blobs, check=False) == records
