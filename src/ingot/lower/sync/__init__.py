"""Barriers between the threads of a block."""
