"""What ranks tell each other unasked, through the store behind their process group."""
