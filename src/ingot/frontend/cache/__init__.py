"""Whole compilations in the disk cache, and their keys."""
