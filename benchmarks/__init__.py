"""Measurements. Targets live here and in docs/performance.md, never in timed tests."""
