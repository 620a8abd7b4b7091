"""Builds valid calls of every operator, and runs and checks them."""
