"""One record for each operator, in the file of its family. Registration, DTensor and the self-test all read these."""

from mie_ops._ops import (
    blocks,
    cache,
    dense,
    hstu,
    hyper_connection,
    indexer,
    loss,
    mindie,
    norm,
    refusals,
    sparse,
    weights,
    window,
)
from mie_ops._ops.record import Record

_FAMILIES = blocks, cache, dense, hstu, hyper_connection, indexer, loss, mindie, norm, refusals, sparse, weights, window
RECORDS: dict[str, Record] = {name: record for family in _FAMILIES for name, record in family.RECORDS.items()}
