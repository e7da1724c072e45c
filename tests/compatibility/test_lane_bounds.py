"""The decoder accepts every lane count and group count that the first release accepted."""

import pytest
from compatibility.lane_bounds import CASES, DIRECTORY, load_codec


@pytest.mark.parametrize("name", CASES)
def test_payload_at_a_released_bound_decodes(name, tmp_path):
    case = CASES[name]
    restored = load_codec(case.model, tmp_path).decompress((DIRECTORY / f"{name}.bf").read_bytes())
    assert list(restored) == list(case.data)
