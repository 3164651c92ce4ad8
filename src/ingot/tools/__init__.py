"""What users hold: `Schedule`, reports on a compilation, and the command line."""
