_target_: bitfold.models.markov.MarkovModel
order: auto # 0 to 32, or auto for the order with the highest marginal likelihood.
max_order: null # The maximum for order=auto. Default: 7 for bytes, 3 to 16 for other alphabets.
concentration: null # The Dirichlet prior's weight, in counts. Default: fitted for each order.
adaptive: false # Whether to update the counts during coding.
