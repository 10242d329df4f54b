"""C++ kernels for a CPU, where XLA is slow on the few tokens of a round.

They are built for this processor on first use. Without a compiler, everything runs on XLA.
"""
