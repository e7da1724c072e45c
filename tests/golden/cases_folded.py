"""Thin images under payload version 2 of `hyperprior`, and one that version 1 wrote."""

from functools import partial

from golden.case_types import Value
from golden.inputs import generate_image

_OPTIONS = {"quality": 30}

CASES = {
    "hyperprior": {
        "folded-row.bf": Value(partial(generate_image, 1, 2051), _OPTIONS),
        "folded-columns.bf": Value(partial(generate_image, 1025, 3), _OPTIONS),
        "folded-grey.bf": Value(lambda: generate_image(9, 1030, 1)[..., 0], _OPTIONS),
        "unfolded-thin.bf": Value(lambda: generate_image(9, 1030, 1)[..., 0], _OPTIONS),
    }
}
DECODE_ONLY = {"hyperprior/unfolded-thin.bf": "The encoder folds an image of this shape."}
