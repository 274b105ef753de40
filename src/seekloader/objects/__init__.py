"""Looking at, copying and saving other people's objects."""
