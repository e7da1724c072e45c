"""Version 2 of the autoregressive payload, whose lanes start at items or rows."""

from functools import partial

from golden.case_types import Value
from golden.inputs import draw_skewed

CASES = {
    "autoregressive": {
        # Lanes of three and of two items.
        f"aligned-{coder}.bf": Value(
            partial(draw_skewed, (5, 6, 7), 5, 3), {"coder": coder, "given": 1}
        )
        for coder in ("range", "ans", "huffman", "shannon")
    }
    | {
        # Groups of 129 and of 128 lanes.
        "aligned-groups.bf": Value(partial(draw_skewed, (257, 5, 13), 5, 4), {"given": 2}),
    },
    "lstm": {"aligned-rows.bf": Value(partial(draw_skewed, (1, 43, 50), 1100, 2))},
}
