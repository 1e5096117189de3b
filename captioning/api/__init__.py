"""Offers the commands `prepare`, `train` and `evaluate` as Python functions."""
