"""Live weights: `Publisher` and `Subscriber`."""
