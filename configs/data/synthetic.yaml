# A source with a known entropy. Use the same keys for training and evaluation: their samples are independent.
_target_: bitfold.training.data.synthetic.SyntheticData
kind: markov # independent, markov or hmm.
symbols: 1000000
alphabet_size: 8
order: 2 # The order of a Markov source.
states: 4 # The number of states of a hidden Markov source.
concentration: 0.5 # The Dirichlet parameter for sampling the tables' rows. Lower is more predictable.
seed: 0 # The seed of the tables and the samples.
transition: null # An explicit table with one row per context or state: [[0.9,0.1],[0.2,0.8]].
emission: null # An explicit table with one row per state, or one distribution if independent.
batch_size: 32
length: 128
