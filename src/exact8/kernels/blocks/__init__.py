"""Weights of 4 or 8 bits with a scale for each block of a channel, which stay packed in memory."""
