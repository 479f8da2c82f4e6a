"""Answers, explanations and measurements, built on search."""
