"""`python -m ingot`."""

from ingot.tools.cli import app

app(prog_name="ingot")
