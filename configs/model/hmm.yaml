_target_: bitfold.models.hmm.HiddenMarkovModel
states: 64
