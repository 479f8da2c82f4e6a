"""Benchmarks. docs/benchmarks.md gives the commands."""
