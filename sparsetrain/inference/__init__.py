"""Evaluation of any causal language model. Internal."""
