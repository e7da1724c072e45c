_target_: bitfold.models.photo.PhotoModel
width: 192
depth: 2
head_width: 48
adaptation_rate: 0.002 # The learning rate of the output heads during coding.
