"""DeepSeek's attention, whose cache holds one row for both key and value."""
