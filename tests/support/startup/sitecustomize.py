"""For the interpreters that tests start. Collecting garbage is a quarter of their imports' time."""

import atexit
import gc

gc.set_threshold(50_000)
atexit.register(gc.freeze)
