"""Finding the best rows: routes, filters and kernels."""
