"""Per-example gradients: a small rule per operation, and the general route."""
