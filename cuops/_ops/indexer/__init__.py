"""DeepSeek's indexer and compressor: the counterpart of kernels_cu/indexer/."""
