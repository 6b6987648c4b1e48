"""What both of Orbax's managers share: the names, policies and life of a run's steps."""
