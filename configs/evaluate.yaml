defaults:
  - _self_
  - data: null # data=synthetic samples the test data from a known source.

checkpoint: shipped:text-1 # Or a model, a checkpoint, a run directory or hf:NAME. A list or a glob compares models.
run_dir: null # The output directory for report.json and report.html. Default: runs/DATE_TIME.

data:
  test: null # Required. A file, a directory or a glob; or a torch Dataset, built with _target_.
  join: false # Whether to concatenate the files and code them as one input.
  train: null # For records: the training data of zstd's dictionary.
  binarize: false # For image stacks: binarise as training did.
  tile: null # For image stacks: cut images into squares of this side.

coder: null # Default: the model's coder. A list, or all, compares coders.
max_error: 0 # For a photo model.
quality: null # For a lossy model: one value, or a list for a rate-distortion curve.
psnr: null # For a lossy model, in dB.
peers: true # Baseline codecs: true for all installed ones, false for none, or a list, such as [xz,zpaq].

device: cpu
threads: null # Default: all cores.
batch_size: null
allow_import: [] # Modules that a custom model may be imported from.
