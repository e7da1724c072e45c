# An LSTM over hashed n-grams, mixed with counts and matches. docs/reference/models/text.md lists the contexts.
_target_: bitfold.models.text.TextModel
embedding: 64
hidden: 64
hashed_rows: 163840
ngrams: [order2, order3, order4, order6, word, words2]
counts: [order1, above, order2, order3, word, order5]
matches: [order16, order8]
local_matches: [shape, order2]
adaptation: 0.004
dropout: null # Default: from 0.5 for at most 1 MB of data to 0 for at least 16 MB.
