"""Training on several ranks: launching them, SLURM, the Lightning strategy, and stopping them."""
