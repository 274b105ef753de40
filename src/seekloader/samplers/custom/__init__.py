"""Other people's samplers: adopting them, replaying them, and opening torchdata's states."""
