"""Document vectors by NetVLAD with term weights, and classes by their prototypes."""
