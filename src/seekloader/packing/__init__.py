"""Documents in rows of one length: the packs, their batches, and an order that balances them."""
