"""Users' callables work although their annotations name types that are never imported."""

import sys
import types

import pytest
from omegaconf import OmegaConf

from bitfold.configs.objects import get_target_parameters
from bitfold.theory import Distribution

pytestmark = pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are eager")

SOURCE = """
from typing import TYPE_CHECKING

from bitfold.models import AutoregressiveModel

if TYPE_CHECKING:
    from collections.abc import Sequence
    from numbers import Real


class AnnotatedModel(AutoregressiveModel):
    def __init__(self, widths: Sequence[int] = (4,)):
        super().__init__()


def double_value(x: Real) -> Real:
    return 2 * x
"""


@pytest.fixture
def user_module(monkeypatch):
    module = types.ModuleType("annotated_user_module")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec(SOURCE, module.__dict__)
    return module


def test_a_model_records_its_arguments(user_module):
    assert user_module.AnnotatedModel([8]).arguments == {"widths": [8]}


def test_a_config_target_lists_its_parameters(user_module):
    config = OmegaConf.create({"model": {"_target_": "annotated_user_module.AnnotatedModel"}})
    assert list(get_target_parameters(config, "model")) == ["self", "widths"]


def test_a_distribution_evaluates_a_function(user_module):
    distribution = Distribution([0.25, 0.75], {"x": [0, 1]})
    assert distribution.expectation(user_module.double_value) == 1.5
