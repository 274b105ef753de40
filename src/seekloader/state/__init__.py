"""The ledger, commits and the saved format. NumPy only: no torch, no I/O."""
