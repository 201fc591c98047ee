"""Utilities that every layer uses: errors, pytree dataclasses, settings, schedules and files."""
