"""What things cost. A field ends in its unit, unless it is a count or a ratio."""
