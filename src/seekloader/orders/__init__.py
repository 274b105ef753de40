"""Orders, dealing, progress and the state format. Pure functions on NumPy: no torch, no I/O."""
