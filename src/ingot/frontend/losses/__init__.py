"""Runs a projection and the loss after it a chunk of rows at a time, so that its logits are never whole.

forms.py     how a tensor holds the projection's rows, and what each view makes of that
region.py    finds the logits, all that is made of them element by element, and the ops that reduce those
scale.py     proves that a backward is its gradient for a loss's gradient of 1, times one number
builder.py   adds ops to a graph
body.py      the same ops on one chunk, in two dims
results.py   what a chunk leaves for each op that reduces, and how that op's value follows
loop.py      the loop on the host
rewrite.py   the pass, and its choice
"""
