"""Loop nests, each with the packing that it reads and a function that plans it as a step."""
