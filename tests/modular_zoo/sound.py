"""The modular families that take or make sound."""

FAMILIES = {}
