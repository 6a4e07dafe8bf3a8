"""The tensors that operators are called on, and what can be done with them."""
