"""The operators across the ranks of `torch.distributed`.

DTensor arguments need nothing from here: their rules are registered at the first call that has one.
"""

from mie_ops.distributed._prefill import indexer_prefill, split_causal_rows

__all__ = ["indexer_prefill", "split_causal_rows"]
