"""GPEX: Gaussian processes that match a network, and the kernel that they learn."""
