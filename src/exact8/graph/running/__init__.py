"""Cuts a graph into segments, plans them and runs them."""
