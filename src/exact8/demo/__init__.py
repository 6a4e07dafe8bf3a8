"""A small trained network on real handwritten digits, in int8 and in float32."""
