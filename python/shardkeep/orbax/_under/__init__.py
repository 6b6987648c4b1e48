"""The engine under the real Orbax, which `install()` puts there."""
