"""Gradient estimators: the moments of the return, and their Jacobian in the parameters."""
