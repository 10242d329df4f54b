"""One entry for each operation, its XLA reference, and the choice of a kernel for the platform."""
