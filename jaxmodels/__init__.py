"""Hugging Face checkpoints as pure Flax modules, tensor-parallel on any JAX mesh.

The public names are listed in __init__.pyi. Each is imported on first use, so importing the
package is quick and leaves JAX untouched.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
