"""Stores a run's settings and weights, which training writes and inference reads."""
