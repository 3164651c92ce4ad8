"""From what `torch.compile` traces to a `Graph` of Funcs and host calls."""
