"""Matrix products: packed weights, the ways to multiply them, and attention."""
