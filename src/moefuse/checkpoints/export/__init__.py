"""Writes checkpoints: a module for each layout, and the folder that their files go to."""
