"""What users hold: reports on a compilation, and the command line."""
