"""IndexAppend."""


class IndexAppend:
    pass
