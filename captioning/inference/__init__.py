"""Captions images with a trained run: builds its inputs, searches, and maps the attention."""
