"""The header fields by which a rerun recognizes a lossy file's input and options."""

import io
from dataclasses import dataclass
from functools import partial

from golden.case_types import Value, load_codec
from golden.inputs import generate_image

from bitfold.file_io.content import Content


@dataclass(frozen=True)
class DigestedValue(Value):
    """An array whose header records a source digest, and with it `quality` or `psnr`."""

    def write(self, model):
        codec, sink = load_codec(model), io.BytesIO()
        options = codec.options(**self.options)
        codec.write(sink, Content(self.create_input()), options, source_digest=bytes(range(8)))
        return sink.getvalue()


CASES = {
    "hyperprior": {
        "digest-quality.bf": DigestedValue(partial(generate_image, 20, 24), {"quality": 40}),
        "digest-psnr.bf": DigestedValue(partial(generate_image, 20, 24), {"psnr": 25}),
    }
}
