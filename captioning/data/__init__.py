"""Turns users' captions, images and regions into a DATA folder, and reads it back."""
