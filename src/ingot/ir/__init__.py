"""The intermediate representations: scalar values, the graph of Funcs, fusions, and the loop IR."""
