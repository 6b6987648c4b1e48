"""`Checkpointer`: when a training run saves, what it keeps, and how it resumes."""
