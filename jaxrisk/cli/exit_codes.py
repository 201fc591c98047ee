"""The nonzero exit codes of the commands."""

EXIT_INVALID_INPUT = 2
EXIT_INFEASIBLE = 3
EXIT_INTERRUPTED = 130
"""The shell's convention for Ctrl-C: 128 + SIGINT."""
