"""A user's own model, in the user's own directory."""

from torch import nn

from bitfold.models import AutoregressiveModel


class Bigram(AutoregressiveModel):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(256, 256)

    def forward(self, previous):
        return self.table(previous)

    def step(self, previous, state):
        return self.table(previous), None
