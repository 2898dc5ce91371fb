"""Development tools: synthetic checkpoints, and training and evaluation of the demo model."""
