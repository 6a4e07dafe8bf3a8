"""A model as a graph of operators, its passes, and the plans that run it."""
