"""One class per op: its contract, its checks and its plan. Ops do not launch, and know no array library."""
