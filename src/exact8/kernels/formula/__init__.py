"""What is computed for each element of a result, and the kernel that evaluates it."""
