"""How work reaches a worker, and how its batch comes back."""
