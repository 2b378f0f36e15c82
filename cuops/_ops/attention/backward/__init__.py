"""Attention's backward pass: the counterpart of kernels_cu/attention/backward/."""
