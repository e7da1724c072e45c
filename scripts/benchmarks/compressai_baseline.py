"""CompressAI's scale hyperprior, timed. `end_to_end.py` runs this, without bitfold.

The weights are untrained, so nothing is downloaded. The networks take as long with any weights.
The entropy coder's time follows the rate, so the latents are scaled to about half a bit a pixel.
"""

import json
import sys

import compressai
import numpy as np
import torch
from compressai.zoo import bmshj2018_hyperprior
from timing import measure_best_time

QUALITY = 4  # Trained, this one gives 0.48 bits a pixel on the Kodak images.
DEVIATION = 0.36  # Of a latent, in steps.


@torch.no_grad()
def main(path: str) -> None:
    """Print the version, the seconds each way and the bytes, as JSON."""
    torch.manual_seed(0)
    image = torch.from_numpy(np.load(path)).permute(2, 0, 1)[None].contiguous() / 255
    model = bmshj2018_hyperprior(QUALITY, pretrained=False).eval()
    gain = DEVIATION / model.g_a(image).std()
    for parameter in model.g_a[-1].parameters():
        parameter *= gain
    model.h_s[-2].weight.zero_()
    model.h_s[-2].bias.fill_(DEVIATION)
    for name, parameter in model.entropy_bottleneck.named_parameters():
        if name.startswith("matrices"):  # Narrows the hyper-latents' prior, as training does.
            parameter += 1.5
    model.update()
    expected = model(image)["x_hat"].clamp(0, 1)  # Also warms up.
    coded, encode_seconds = measure_best_time(lambda: model.compress(image))
    decoded, decode_seconds = measure_best_time(lambda: model.decompress(**coded))
    if not torch.allclose(decoded["x_hat"], expected, atol=1e-4):
        sys.exit("CompressAI did not decode what it encoded")
    size = sum(len(string) for (string,) in coded["strings"])
    print(json.dumps([compressai.__version__, encode_seconds, decode_seconds, size]))


if __name__ == "__main__":
    main(sys.argv[1])
