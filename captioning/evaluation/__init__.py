"""Results files, the scorers that need Java, and pictures and analyses of attention."""
