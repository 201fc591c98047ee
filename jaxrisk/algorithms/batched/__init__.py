"""Learners that step many environments in parallel, and maximize an expected utility."""
