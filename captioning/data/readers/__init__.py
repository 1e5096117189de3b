"""Reads the formats of captions that users bring."""
