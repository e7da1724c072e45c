# Arguments of Lightning's Trainer. Add other arguments with +, as in +trainer.accumulate_grad_batches=4.
max_steps: null # If set, the schedule depends on steps, not time, and the run is reproducible.
max_time: null # DD:HH:MM:SS. If both limits are null, the limit is ten minutes.
precision: auto # bf16-mixed if the hardware supports it, and 32-true otherwise.
devices: 1
gradient_clip_val: 1.0
