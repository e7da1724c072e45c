"""The golden files of `parallel_ans`: one lane, and several of which the last is shorter."""

from functools import partial

from golden.case_types import Value
from golden.inputs import draw_skewed, generate_text

_OPTIONS = {"coder": "parallel_ans"}

CASES = {
    "gru": {
        "parallel_ans.bf": Value(partial(generate_text, 150), _OPTIONS),
        "parallel-lanes.bf": Value(partial(generate_text, 2049), _OPTIONS, large=True),
    },
    "lstm": {"parallel_ans.bf": Value(lambda: draw_skewed(99, 1100, 1).astype(">i4"), _OPTIONS)},
    "transformer": {"parallel_ans.bf": Value(partial(generate_text, 150), _OPTIONS)},
    "autoregressive": {
        "parallel_ans.bf": Value(partial(draw_skewed, 131, 5, 1), _OPTIONS | {"given": 2}),
    },
    "llama": {"parallel_ans.bf": Value(lambda: generate_text(200) + b"\xff\0", _OPTIONS)},
    "gpt2": {"parallel_ans.bf": Value(lambda: generate_text(200) + b"\xff\0", _OPTIONS)},
}
