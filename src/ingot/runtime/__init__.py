"""Runs plans: the launch list, kernel variants, and the cache."""
