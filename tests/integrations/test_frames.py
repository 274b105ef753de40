"""With every framework imported, the adapters still leave the program's frames alone."""

import accelerate  # noqa: F401
import lightning.pytorch  # noqa: F401
import pytorch_lightning  # noqa: F401

from tests.loader.test_driver import test_a_tensor_that_the_calling_method_deletes_is_freed  # noqa: F401
