"""Map-style datasets, whose rows are read by the indices that a sampler gives."""
