"""Whole models through bits-back: round trips, rates, and bad input."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import generate_blobs
from torch import nn

from bitfold.coding.codec import Codec
from bitfold.coding.engines.latent.schedule import Schedule
from bitfold.coding.store.model_file import ModelFile
from bitfold.errors import ConfigError, DamagedFileError, InputError, ModelError
from bitfold.evaluation import render
from bitfold.evaluation.items import evaluate_codec
from bitfold.evaluation.request import EvaluationRequest
from bitfold.models import Batch, LatentModel
from bitfold.models.distributions import Bernoulli, Normal
from bitfold.models.elbo import compute_importance_weighted_bits, sample_elbo_terms
from bitfold.models.hierarchical_vae import HierarchicalVAE
from bitfold.models.vae.model import VAE
from bitfold.models.vae.pixel_head import Neighborhood

SMALL = {"width": 16, "depth": 1, "head_sizes": [8]}


class Spots(LatentModel):
    """A user's textbook VAE of binary spots, which a label turns upside down."""

    conditional = True

    def __init__(self, fault=""):
        super().__init__([8, 8], 2, latent_shapes=[[3]])
        self.fault = fault
        self.encoder = nn.Sequential(nn.Linear(65, 32), nn.Tanh(), nn.Linear(32, 6))
        self.decoder = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 64))

    def posterior(self, value, layer, given):
        inputs = torch.cat([value.flatten(1), given[:, None]], 1).float()
        mean, log_scale = self.encoder(inputs).chunk(2, 1)
        return Normal(mean[:, :2] if self.fault == "latent" else mean, log_scale)

    def likelihood(self, latent, layer, given):
        logits = self.decoder(torch.cat([latent, given[:, None].float()], 1))
        if self.fault == "shape":
            return Bernoulli(logits)
        return Bernoulli(logits.view(-1, 8, 8) * (math.nan if self.fault == "nan" else 1))


def generate_spots(count, seed):
    labels = np.arange(count) % 2
    return (generate_blobs(count, seed=seed) > 0).astype(np.uint8) ^ labels[:, None, None].astype(
        "u1"
    ), labels


def fit_model(model, items, labels=None, steps=150):
    items = torch.from_numpy(items).long()
    model.prepare([Batch(items)])
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(steps):
        rows = torch.randint(len(items), (32,))
        loss = model.loss(
            Batch(items[rows], None if labels is None else torch.tensor(labels)[rows])
        )
        optimizer.zero_grad()
        (loss.bits / loss.symbols).backward()
        optimizer.step()
    return create_codec(model)


def create_codec(model):
    return Codec(ModelFile.from_model(model), threads=1)


def run_round_trip(codec, block, **options):
    """A round trip that cannot fall back on storing the block. Returns the payload."""
    settings = codec.options(**options)
    payload = codec.engine.encode(block, settings).payload
    np.testing.assert_array_equal(codec.engine.decode(payload, block.shape, settings), block)
    return payload


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="module")
def grey():
    torch.manual_seed(0)
    model = HierarchicalVAE([8, 8], 256, [4, 2], "dense", upper_width=8, neighbours=0, **SMALL)
    return fit_model(model, generate_blobs(500))


@pytest.fixture(scope="module")
def labelled():
    torch.manual_seed(0)
    return fit_model(Spots(), *generate_spots(500, seed=0), steps=300)


def test_the_file_reaches_the_elbo_and_beats_two_parts(grey):
    items = generate_blobs(1500, seed=1)
    estimate = grey.engine.estimate_rate(grey.file.float_model(), items, grey.options())
    size = 8 * len(run_round_trip(grey, items))
    assert size == pytest.approx(estimate.model_bits, rel=0.007)
    assert size < 8 * len(run_round_trip(grey, items, coder="two_part")) - len(items)
    parts = dict(estimate.parts)
    assert abs(parts.pop("startup")) < 500
    assert parts["kl_1"] > len(items)
    assert sum(parts.values()) == pytest.approx(estimate.model_bits)


def test_one_item_needs_no_initial_bits(grey):
    items = generate_blobs(8, seed=1)
    elbo = sample_elbo_terms(grey.file.float_model(), items, None, 16).total.mean()
    assert np.mean([8 * len(run_round_trip(grey, item[None])) for item in items]) < elbo + 40


def test_a_users_model_codes_with_side_information(labelled):
    items, labels = generate_spots(2000, seed=1)
    blob = labelled.compress(items, given=labels)
    np.testing.assert_array_equal(labelled.decompress(blob, given=labels), items)
    elbo = sample_elbo_terms(labelled.file.float_model(), items, labels, 4).total.mean(0).sum()
    assert 8 * len(blob) == pytest.approx(float(elbo), rel=0.03)
    with pytest.raises(DamagedFileError, match="given"):
        labelled.decompress(blob, given=1 - labels)


def test_the_importance_weighted_bound_closes_in_on_the_evidence(labelled):
    model, (items, labels) = labelled.file.float_model(), generate_spots(4, seed=1)
    total = sample_elbo_terms(model, items, labels, 2000, analytic=False).total
    axis = torch.linspace(-5, 5, 41)
    latents = torch.cartesian_prod(axis, axis, axis)
    evidence = []
    with torch.no_grad():
        for item, label in zip(items, labels, strict=True):
            likelihood = model.likelihood(latents, 0, torch.full((len(latents),), label))
            joint = likelihood.log_prob(torch.tensor(item).long()).sum((1, 2))
            joint += model.prior(None).log_prob(latents).sum(1) + 3 * math.log(0.25)
            evidence.append(-joint.logsumexp(0) / math.log(2))
    bound = compute_importance_weighted_bits(total)
    assert -0.1 < bound.mean() - np.mean(evidence) < (total.mean() - np.mean(evidence)) / 2


@pytest.mark.parametrize(
    ("build", "shape", "size"),
    [
        (lambda *a: VAE(*a, **SMALL), (5, 4), 256),
        (lambda *a: VAE(*a, neighbours=1, slope=3, **SMALL), (3, 1, 2), 2),
        (lambda *a: VAE(*a, neighbours=0, likelihood="categorical", **SMALL), (2, 3, 3), 256),
        (lambda *a: VAE(*a, components=1, **SMALL), (7,), 1000),
        (lambda *a: HierarchicalVAE(*a, [2, 3, 2], upper_width=8, **SMALL), (5, 3, 3), 256),
    ],
)
def test_any_items_round_trip_in_the_same_bytes_at_any_batch_size(build, shape, size):
    model = build(list(shape), size)
    codec, noise = create_codec(model), np.random.default_rng(0).integers(size, size=(12, *shape))
    noise[3], noise[4] = 0, size - 1
    block = noise.astype(codec.symbol_dtype)
    assert run_round_trip(codec, block) == run_round_trip(codec, block, batch_size=2)
    previews = model.previews(Batch(torch.from_numpy(noise)))
    assert {image.shape for image in previews.values()} == {previews["originals"].shape}


def test_a_file_outlives_a_larger_symbols_at_once_and_names_a_smaller(labelled, monkeypatch):
    items, labels = generate_spots(100, seed=1)
    blob = labelled.compress(items, given=labels)
    monkeypatch.setattr(Spots, "symbols_at_once", 1 << 20)
    np.testing.assert_array_equal(Codec(labelled.file).decompress(blob, given=labels), items)
    monkeypatch.setattr(Spots, "symbols_at_once", 64)
    with pytest.raises(DamagedFileError, match="symbols_at_once allows 1"):
        Codec(labelled.file).decompress(blob, given=labels)


def test_extreme_weights_lose_nothing():
    model = VAE([4, 4], **SMALL)
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 300
    run_round_trip(
        create_codec(model), np.random.default_rng(0).integers(256, size=(9, 4, 4), dtype="u1")
    )


@pytest.mark.parametrize(("size", "slope"), [(1, 1), (8, 1), (12, 2), (30, 3)])
@pytest.mark.parametrize("shape", [(1, 1), (1, 6), (6, 1), (5, 7)])
def test_a_pixel_sees_earlier_waves_alone(shape, size, slope):
    neighbourhood = Neighborhood(*shape, size, slope)
    assert sorted(neighbourhood.order) == list(range(math.prod(shape)))
    for wave in neighbourhood.wavefronts:
        indices = neighbourhood.neighbors[:, wave]
        assert ((indices < wave.start) | (indices == math.prod(shape))).all()


def test_arrays_of_any_layout_round_trip_in_their_shape(grey):
    items = generate_blobs(6, seed=1)
    for array in (
        items[0],
        items[:0],
        items[::2, ::-1],
        np.asfortranarray(items),
        torch.tensor(items),
    ):
        np.testing.assert_array_equal(grey.decompress(grey.compress(array)), array, strict=True)


def test_a_stack_too_cheap_to_pay_for_groups_still_has_few():
    schedule, groups = Schedule(10_000, 1000), []
    while (start := groups[-1].stop if groups else 0) < 10_000:
        groups.append(schedule.plan_next_group(start, max_bits_back_count=0))
    assert len(groups) < 80
    assert all(group.two_part for group in groups)


@pytest.mark.parametrize(
    ("array", "message"),
    [
        (
            np.zeros((3, 8, 9), "u1"),
            r"expected an item of shape \(8, 8\).*found the shape \(3, 8, 9\)",
        ),
        (np.zeros((3, 8, 8), "f4"), "expected integers.*found float32"),
        (np.full((3, 8, 8), 256), "0 to 255, and found 256"),
    ],
)
def test_unsupported_arrays_are_rejected(grey, array, message):
    with pytest.raises(InputError, match=message):
        grey.compress(array)


def test_a_malformed_payload_is_rejected(grey):
    for seed in range(3):
        payload = np.random.default_rng(seed).bytes(4000) + b"\1"
        with pytest.raises(DamagedFileError):
            grey.engine.decode(payload, (5, 8, 8), grey.options())


@pytest.mark.parametrize(
    ("fault", "message"), [("nan", "NaN"), ("shape", r"shape \(1, 8, 8\)"), ("latent", "means")]
)
def test_a_faulty_model_is_named(fault, message):
    with pytest.raises(ModelError, match=f"Spots.*{message}"):
        create_codec(Spots(fault)).compress(np.zeros((8, 8), "u1"), given=0)


@pytest.mark.parametrize(
    "arguments",
    [
        {"item_shape": [10**6, 10**6]},
        {"item_shape": [1024, 1024]},
        {"item_shape": [10**5]},
        {"depth": 10**9},
        {"network": "recurrent"},
        {"likelihood": "bernoulli"},
        {"head_sizes": [0]},
    ],
)
def test_unsupported_arguments_are_rejected(arguments):
    with pytest.raises(ConfigError):
        VAE(**{"item_shape": [8, 8]} | arguments)


def test_the_report_splits_the_rate_and_measures_the_saving(grey, tmp_path):
    np.save(path := tmp_path / "test.npy", items := generate_blobs(60, seed=1))
    report = evaluate_codec(grey, EvaluationRequest(str(path), baselines=["xz", "png"]))
    record = json.loads(json.dumps(render.to_record(report)))

    def measure_rate(name):
        return record[f"{name}_bits_per_symbol"]

    assert measure_rate("reconstruction") + measure_rate("kl_1") + measure_rate(
        "kl_2"
    ) == pytest.approx(measure_rate("model"))
    assert (
        measure_rate("importance_weighted")
        < measure_rate("model")
        < measure_rate("achieved")
        < measure_rate("two_part")
    )
    assert measure_rate("two_part") == 8 * len(grey.compress(items, coder="two_part")) / items.size
    assert list(record["peers"]) == ["xz -9e", "PNG"]
    stripped = evaluate_codec(
        Codec(replace(grey.file, float_weights=None)), EvaluationRequest(str(path), baselines=False)
    )
    assert stripped.result.compressed_bytes == report.result.compressed_bytes
