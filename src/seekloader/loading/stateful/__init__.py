"""Map-style datasets that have a `state_dict` and a `load_state_dict` of their own."""
