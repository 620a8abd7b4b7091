"""The commands of `python -m mie_ops`."""
