"""The tree of loops of one launch, where each stage keeps its values, and the statements that follow."""
