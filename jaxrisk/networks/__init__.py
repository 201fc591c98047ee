"""Neural networks for the policies and critics of simulators."""
