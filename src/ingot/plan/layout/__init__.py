"""The strides of the tensors that no user sees."""
