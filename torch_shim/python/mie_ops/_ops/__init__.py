"""One record for each operator, in the file of its family. Registration, DTensor and the self-test all read these."""

from mie_ops._ops import blocks, cache, dense, hstu, indexer, loss, norm, refusals, sparse, weights, window
from mie_ops._ops.record import Record

RECORDS: dict[str, Record] = {
    name: record
    for family in (blocks, cache, dense, hstu, indexer, loss, norm, refusals, sparse, weights, window)
    for name, record in family.RECORDS.items()
}
