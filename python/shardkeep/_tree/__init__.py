"""Pytrees, and how each kind of leaf is stored."""
