"""Restores and describes one tree, by Orbax's rules."""
