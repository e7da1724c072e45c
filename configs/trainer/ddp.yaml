# One process per device, on one or more nodes. data.batch_size is per process.
defaults:
  - default

strategy: ddp
devices: auto # All GPUs. On CPUs, set the number of processes.
num_nodes: 1
