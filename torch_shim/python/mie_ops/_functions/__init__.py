"""The functions that `mie_ops` exports under names of its own, by job. `docs/functions.md` has their conventions."""
