"""One profile per vendor. No vendor's name appears outside this package.

The names below are public, for packages that add a back end; the modules are not.
"""

from restride.backends.extension import Array, Kernel, Work
from restride.backends.profile import Backend, Tile
from restride.backends.registry import shipped

__all__ = ["Array", "Backend", "Kernel", "Tile", "Work", "shipped"]
