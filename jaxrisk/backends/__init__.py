"""Inner loops, table indexing and random draws, with CPU and GPU back ends."""
