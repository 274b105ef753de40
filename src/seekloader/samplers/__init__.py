"""The torch faces of the orders, and the adoption of other people's samplers."""
