"""Loading, describing and converting checkpoints of any format."""
