"""Optimisations of the loop IR. `driver` has their order."""
