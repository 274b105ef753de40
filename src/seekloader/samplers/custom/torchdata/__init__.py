"""Going on from a state of torchdata's StatefulDataLoader, without importing torchdata."""
