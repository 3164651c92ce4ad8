"""Which Funcs are stored, and which share a kernel."""
