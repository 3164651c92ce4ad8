"""Accumulators, and how threads and blocks combine theirs."""
