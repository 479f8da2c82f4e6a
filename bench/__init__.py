"""Benchmarks. docs/benchmarks.md gives the commands."""

from vecsel.devices import import_faiss

import_faiss()  # before any script does, so that as a peer too it multiplies at its best
