"""Vector instructions for the kernels. Only this package handles raw pointers.

Nothing here checks bounds: callers pass places that exist, in arrays whose last axis is dense.
"""
