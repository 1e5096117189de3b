"""Evaluates captions: reads results files, runs Java's scorers, and analyzes attention."""
