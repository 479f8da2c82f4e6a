"""Thin layers over `Index`. Each needs its own extra, such as vecsel[langchain]."""
