"""Files that were written once decode for good, and the same input still gives the same bytes."""

import importlib
import inspect
import io
from dataclasses import replace

import exact_cases
import pytest
from golden import cases, own_models, write
from golden.cases import (
    CASES,
    FILES,
    OWN_MODULE,
    PRETRAINED,
    SHIPPED,
    TRAINED,
    get_model_path,
    load_codec,
    read_stored_digests,
    verify_model_files,
    verify_quantizer,
)
from support import SIMULATED_MACHINES, run_python

import bitfold
from bitfold.coding import container
from bitfold.coding.registry import FAMILIES
from bitfold.coding.store.model_names import list_shipped_models, read_model
from bitfold.errors import ModelError
from bitfold.file_io.content import SOURCE_FORMATS
from bitfold.models.text.config import CONTEXTS

BUILT_IN = [model for model in TRAINED if model not in ("autoregressive", "latent")]


def list_members(path):
    """The header and the blocks of each."""
    members = container.Reader(io.BytesIO(path.read_bytes())).read_members()
    return [(member.header, [frame.block for frame in member.frames]) for member in members]


def assert_unchanged(model):
    """Its model file and its checkpoint both read a golden file, and export the golden model."""
    name, case = next(iter(CASES[model].items()))
    exported = read_model(get_model_path(model), [OWN_MODULE]).strip_weights().to_bytes()
    for path in (get_model_path(model), FILES / model / "best.ckpt"):
        codec = bitfold.load(path, allow_import=[OWN_MODULE])
        assert case.read(codec, FILES / model / name)
        assert codec.file.strip_weights().to_bytes() == exported


@pytest.mark.parametrize("model", CASES)
def test_files_decode_and_are_written_again(model):
    verify_model_files(model)


@pytest.mark.parametrize("model", TRAINED)
def test_the_quantiser_changes_only_with_its_revision(model):
    verify_quantizer(model)


def test_a_raised_revision_needs_a_pinned_identity_and_is_held_to_it(tmp_path, monkeypatch):
    engine = FAMILIES["hmm"].load_engine_class()
    monkeypatch.setattr(engine, "revision", engine.revision + 1)
    for module in (cases, write):
        monkeypatch.setattr(module, "IDENTITIES", tmp_path / "identities.txt")
    with pytest.raises(AssertionError, match="has no identity for revision"):
        verify_quantizer("hmm")

    write.append_missing_identity("hmm")
    verify_quantizer("hmm")

    monkeypatch.setattr(engine, "freeze", lambda model: {})
    write.append_missing_identity("hmm")  # It must leave the pinned identity as it is.
    with pytest.raises(AssertionError, match="raise its revision"):
        verify_quantizer("hmm")


def test_the_current_revision_of_every_family_has_golden_files():
    pinned = {(load_codec(model).file.family, load_codec(model).file.revision) for model in CASES}
    current = {(name, family.load_engine_class().revision) for name, family in FAMILIES.items()}
    assert current - pinned == set()


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_every_exact_operation_gives_the_bits_that_it_always_gave():
    assert exact_cases.compute_digests() == read_stored_digests()


SIMULATED_MACHINE_SCRIPT = """
from golden import cases

for model in cases.TRAINED:
    cases.verify_model_files(model, large=False)
    cases.verify_quantizer(model)
"""


@pytest.mark.parametrize("machine", SIMULATED_MACHINES)
def test_another_machine_reads_and_writes_the_same_files(machine):
    run_python("-c", SIMULATED_MACHINE_SCRIPT, environment=SIMULATED_MACHINES[machine])


def test_every_file_has_its_case():
    paths = [*FILES.glob("*/*.bf"), *FILES.glob("*/*.hex")]
    actual = {path.relative_to(FILES).as_posix() for path in paths}
    assert actual == {f"{model}/{name}" for model in CASES for name in CASES[model]}


def test_every_decode_only_entry_names_a_case():
    assert set(cases.DECODE_ONLY) <= {f"{model}/{name}" for model in CASES for name in CASES[model]}


def test_every_shipped_model_has_files():
    assert set(list_shipped_models()) == set(map(get_model_path, SHIPPED))


def test_every_family_has_a_coded_block_from_each_of_its_coders():
    expected = {
        (load_codec(m).file.family, coder) for m in CASES for coder in load_codec(m).engine.coders
    }
    actual = {
        (load_codec(path.parent.name).file.family, header.coder)
        for path in FILES.glob("*/*.bf")
        for header, blocks in list_members(path)
        if not all(block.is_stored for block in blocks)
    }
    assert actual == expected
    assert {family for family, _ in actual} == set(FAMILIES)


def test_every_part_of_the_container_is_in_some_file():
    files = [list_members(path) for path in FILES.glob("*/*.bf")]
    headers, runs = zip(*(member for members in files for member in members), strict=True)
    for field in vars(headers[0]):
        assert any(getattr(header, field) for header in headers), field
    assert {header.array.source_format for header in headers if header.array} == set(SOURCE_FORMATS)
    assert {header.coder for header in headers} == set(container.CODERS)
    assert {block.is_stored for blocks in runs for block in blocks} == {False, True}
    assert {len(blocks) for blocks in runs} >= {0, 1, 2}
    assert max(map(len, files)) > 1


def test_a_full_block_is_as_long_as_ever():
    """A reader refuses longer blocks, and most of these would take too long to code here."""
    rows = dict.fromkeys(["text", "records", "markov", "adaptive", "hmm"], 2**23)
    rows |= dict.fromkeys(["gru", "lstm", "transformer", "autoregressive", *PRETRAINED], 2**20)
    assert {model: load_codec(model).engine.get_max_block_rows(()) for model in rows} == rows
    assert load_codec("vae").engine.get_max_block_rows((6, 6)) == 2**23 // 36
    assert load_codec("hyperprior").engine.get_max_block_rows((1024, 3)) == 25 * 1024


def test_each_text_context_has_the_table_that_it_always_had():
    """Only a model that counts in a context reaches its size, and no golden model counts in all."""
    slot_bits = [8, 14, 16, 17, 18, *[20] * 6, 17, *[20] * 4, 17, 17]
    assert list(CONTEXTS.values())[: len(slot_bits)] == slot_bits


@pytest.mark.parametrize("model", BUILT_IN)
def test_a_later_release_reads_old_models(model, monkeypatch):
    """It has other defaults, another name for the class, and another quantiser."""
    name = load_codec(model).file.family
    family, module_name = FAMILIES[name], FAMILIES[name].model.partition(":")[0]
    model_class, engine = family.load_model_class(), family.load_engine_class()
    module = importlib.import_module(f"bitfold.models.{module_name}")
    monkeypatch.setattr(
        model_class.__init__,
        "__defaults__",
        ("new",) * len(model_class.__init__.__defaults__),
    )
    monkeypatch.delattr(module, model_class.__name__)
    monkeypatch.setattr(module, "Renamed", type("Renamed", (model_class,), {}), raising=False)
    monkeypatch.setitem(FAMILIES, name, replace(family, model=f"{module_name}:Renamed"))
    monkeypatch.setattr(engine, "revision", engine.revision + 1)
    monkeypatch.setattr(engine, "freeze", lambda model: {})
    assert_unchanged(model)


def add_temperature(model_class, default):
    """A latent model's class with one more argument, under which 1 gives the old outputs."""

    class Tempered(model_class):
        def __init__(self, temperature=default, **arguments):
            super().__init__(**arguments)
            self.temperature = temperature

        def likelihood(self, latent, layer, given):
            return super().likelihood(latent / self.temperature, layer, given)

    return Tempered


def test_an_added_argument_never_takes_its_default_in_an_old_model(monkeypatch):
    family = FAMILIES["vae"]
    model_class = family.load_model_class()
    monkeypatch.setattr(
        inspect.getmodule(model_class), model_class.__name__, add_temperature(model_class, 2)
    )
    with pytest.raises(ModelError, match="lacks the argument 'temperature'"):
        assert_unchanged("vae")

    monkeypatch.setitem(FAMILIES, "vae", replace(family, added_arguments={"temperature": 1}))
    assert_unchanged("vae")
    old = read_model(get_model_path("vae"))
    assert replace(old, arguments=old.arguments | {"temperature": 2}).identity != old.identity


def test_a_users_class_may_be_renamed_and_grow_while_its_outputs_stay(monkeypatch):
    model_class = own_models.Labelled
    monkeypatch.setattr(own_models, "Labelled", add_temperature(model_class, 1))
    assert_unchanged("latent")

    monkeypatch.setattr(own_models, "Labelled", add_temperature(model_class, 2))
    with pytest.raises(ModelError, match="the model changed"):
        bitfold.load(FILES / "latent/best.ckpt", allow_import=[OWN_MODULE])
    monkeypatch.delattr(own_models, "Labelled")
    with pytest.raises(ModelError, match="keep that name as an alias"):
        assert_unchanged("latent")
