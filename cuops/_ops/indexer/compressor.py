"""Compressor."""


class Compressor:
    pass
