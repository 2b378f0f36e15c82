"""The ops in plain NumPy. These run for arrays in host memory, and are what the kernels are tested against.

Each function gets checked views in one canonical shape, and raises for bad index values before it writes.
"""
