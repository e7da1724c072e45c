"""The training runs that the first release wrote: their commands, data and archives.

Each run was interrupted by SIGTERM at `INTERRUPTED_STEP` of `MAX_STEPS`. Together they use every
optimizer and every data class of that release. The checkpoints depend on the commands and the
data, so an entry is only ever added, and never edited.
"""

from pathlib import Path

import numpy as np
from golden import inputs
from PIL import Image

ARCHIVE_DIRECTORY = Path(__file__).parent / "files" / "runs"
INTERRUPTED_STEP, MAX_STEPS = 4, 6

_COMMON = (
    f"run_dir=run trainer.max_steps={MAX_STEPS} schedule.validations=3 schedule.max_passes=null "
    "device=cpu trainer.precision=32-true"
)
_WINDOWS = "data.batch_size=4 data.length=32"
_TEXT = f"model.embedding=32 model.hidden=16 model.hashed_rows=64 {_WINDOWS} data.train=text.txt"

_OVERRIDES = {
    "text-muon": f"experiment=text optimizer=muon {_TEXT} model.ngrams=[order2] "
    "model.counts=[order1] model.matches=[order8] model.local_matches=[]",
    "records-muon": f"experiment=records optimizer=muon {_TEXT} model.ngrams=[order2] "
    "model.local_matches=[]",
    "bytes-muon": f"experiment=gru data=bytes model.width=2 model.embedding=2 {_WINDOWS} "
    "data.train=text.txt",
    "sequence-soap": "experiment=transformer data=sequence optimizer=soap model.width=4 "
    f"model.depth=1 model.heads=1 model.window=8 {_WINDOWS} data.train=symbols.npy",
    # SOAP's state for the smallest text model takes a megabyte, so this model stands in for it.
    "sparse-soap": f"experiment=gru data=sequence optimizer=soap {_WINDOWS} data.train=symbols.npy "
    "~model +model._target_=golden.own_models.SparseBigram",
    # Its validation loss rises at every step, so its best checkpoint is older than its last.
    "symbols-adamw": f"experiment=hmm model.states=2 {_WINDOWS} data.train=text.txt "
    "data.val=noise.bin",
    "synthetic-adamw": f"experiment=hmm data=synthetic model.states=2 {_WINDOWS} data.symbols=2000",
    "items-muon": "experiment=vae model.latent_size=2 model.width=4 model.head_sizes=[4] "
    "data.batch_size=8 data.train=items.npy",
    "pixels-soap": "experiment=photo model.width=16 model.head_width=16 data.crop=16 "
    "data.batch_size=32 data.train=photos",
    "crops-adamw": "experiment=hyperprior optimizer=adamw model.width=4 model.analysis_width=4 "
    "model.synthesis_width=4 model.synthesis_depth=1 data.crop=64 data.batch_size=1 "
    "data.train=photos",
    "dataset-adamw": "experiment=gru optimizer=adamw data=dataset data.given=true "
    "data.train={_target_:golden.own_models.pairs} ~model "
    "+model._target_=golden.own_models.Labelled",
}
COMMANDS = {name: f"{overrides} {_COMMON}".split() for name, overrides in _OVERRIDES.items()}


def get_archive_path(name):
    """Return the archive that holds the directory `run` and the file `parameters.json`."""
    return ARCHIVE_DIRECTORY / f"{name}.tar.xz"


def write_training_data(directory):
    """Write the files that `COMMANDS` name into `directory`."""
    (directory / "text.txt").write_bytes(inputs.generate_text(4000, seed=0))
    (directory / "noise.bin").write_bytes(inputs.generate_noise(500, seed=0))
    np.save(directory / "symbols.npy", inputs.draw_skewed(2000, 5, 0))
    np.save(directory / "items.npy", inputs.generate_spots(60, seed=0))
    (directory / "photos").mkdir()
    for seed in range(3):
        Image.fromarray(inputs.generate_image(64, 64, seed=seed)).save(
            directory / f"photos/{seed}.png"
        )
