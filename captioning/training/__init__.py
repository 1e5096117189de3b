"""Trains captioners. trainer.py has the loop, and the other modules its parts."""
