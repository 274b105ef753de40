"""Seeding the generators that other people's code draws from."""
