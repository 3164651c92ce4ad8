"""What ties a forward graph to its backward: which tensors are saved, and in what form."""
