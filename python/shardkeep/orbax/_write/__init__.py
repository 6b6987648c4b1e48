"""Writes one checkpoint in Orbax's format, from any group of processes, under one commit."""
