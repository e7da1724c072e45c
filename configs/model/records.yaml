# The text model for independently decodable records: matches within a record, and no adaptation.
_target_: bitfold.models.records.RecordsModel
embedding: 64
hidden: 192
hashed_rows: 65536
ngrams: [order2, order3, order4, order6, order12, shape]
local_matches: [order6, order2]
dropout: null # Default: from 0.5 for at most 1 MB of data to 0 for at least 16 MB.
