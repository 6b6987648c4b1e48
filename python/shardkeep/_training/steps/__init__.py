"""The places where a run's steps can live."""
