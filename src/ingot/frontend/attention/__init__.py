"""Puts attention, however it is spelt, into the one form that the planner chains (`plan/chain/`).

choice.py      ours or the library's
softmax.py     the form: a softmax in terms of the two ops that mark it, and its backward
sdpa.py        writes `scaled_dot_product_attention` out, while AOTAutograd traces
matching.py    finds a softmax between two products, and its backward
paths.py       proves that the ops between two nodes only reshape and scale
rewrite.py     the pass over an inference graph, and the one over a joint graph
recompute.py   has the backward compute the scores and the masks again
gradients.py   lays out the gradients of the queries, keys and values
flex.py        the same form for flex attention
flex_blocks.py the scores that the lists of a `BlockMask` leave
flex_chunks.py flex attention that is not ours, a few queries at a time
"""
