"""A user's module. Golden models name its classes and pin their outputs: only ever add to it."""

import torch
from golden import inputs
from torch import nn

from bitfold.models import AutoregressiveModel, LatentModel
from bitfold.models.distributions import Categorical, Normal


class Replayed(AutoregressiveModel):
    """Has no `step`, and takes a label."""

    conditional = True

    def __init__(self, width=4):
        super().__init__(alphabet_size=5, domain="sequence")
        self.symbol, self.label = nn.Embedding(5, width), nn.Embedding(3, width)
        self.mix = nn.Conv1d(width, 5, 2, padding=1)

    def forward(self, previous, given):
        hidden = nn.functional.gelu(self.symbol(previous) + self.label(given)[:, None])
        return self.mix(hidden.mT)[..., :-1].mT


class Labelled(LatentModel):
    """Has a prior that depends on a label."""

    conditional = True

    def __init__(self, item_shape, width=8):
        super().__init__(item_shape, alphabet_size=5, latent_shapes=[[2]])
        (size,) = item_shape
        self.encoder = nn.Sequential(nn.Linear(size, width), nn.SiLU(), nn.Linear(width, 4))
        self.decoder = nn.Sequential(nn.Linear(2, width), nn.Tanh(), nn.Linear(width, 5 * size))
        self.label = nn.Embedding(3, 4)

    def posterior(self, items, layer, given):
        return Normal(*self.encoder(items / 4).chunk(2, dim=1))

    def likelihood(self, latent, layer, given):
        return Categorical(self.decoder(latent).view(-1, *self.item_shape, 5))

    def prior(self, given):
        return Normal(*(self.label(given) / 8).chunk(2, dim=1))


class SparseBigram(AutoregressiveModel):
    """Has an embedding with sparse gradients."""

    def __init__(self, width=2):
        super().__init__(alphabet_size=5, domain="sequence")
        self.embedding, self.head = nn.Embedding(5, width, sparse=True), nn.Linear(width, 5)

    def forward(self, previous):
        return self.head(self.embedding(previous))


def pairs():
    """Training data for the conditional models: (symbols, label)."""
    symbols, labels = inputs.draw_skewed((200, 12), 5, 0), inputs.draw_integers(200, 3, 0)
    return torch.utils.data.TensorDataset(torch.tensor(symbols), torch.tensor(labels))
