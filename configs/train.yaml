defaults:
  - _self_
  - model: null
  - data: bytes
  - optimizer: adamw
  - trainer: default
  - experiment: text

model: ??? # Set by the experiment.
run_dir: null # A new or empty directory. Default: runs/DATE_TIME, or that of the resumed run.
resume: null # A run directory or a checkpoint. Add it to the command that started the run.
seed: 0
device: auto # cpu, cuda or cuda:N. auto selects a GPU if one is available.

schedule: # warmup, hold and kl_warmup are fractions of the run.
  _target_: bitfold.training.schedule.Schedule
  warmup: 0.02 # The learning rate increases to optimizer.lr over this fraction.
  hold: 0.3 # The learning rate decays linearly after this fraction.
  final: 0.01 # The final learning rate divided by optimizer.lr.
  kl_warmup: 0.0 # The weight of a latent model's KL term increases from 0 to 1 over this fraction.
  max_passes: null # Ends the run, fully annealed, after this many epochs.
  validations: null # The number of validations. Default: 20, or fewer in a run of under 200 steps.
