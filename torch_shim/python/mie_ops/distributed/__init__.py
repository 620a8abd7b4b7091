"""The operators across the ranks of `torch.distributed`.

DTensor arguments need nothing from here: their rules are in place once `mie_ops` and `torch.distributed.tensor` have
both been imported, in either order.
"""

from mie_ops.distributed._prefill import indexer_prefill, split_causal_rows

__all__ = ["indexer_prefill", "split_causal_rows"]
