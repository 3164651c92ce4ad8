"""What happens when Ingot itself fails: the error says so, and names a script that reproduces it."""
