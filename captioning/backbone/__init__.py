"""Turns images into grids of features, with a CNN or a transformer."""
