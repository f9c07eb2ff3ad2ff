"""torchmetrics imports SciPy, matplotlib and transformers if they are installed, which takes half of a rank's start.

The tests start hundreds of processes. So there it is told that they are not, as in a user's plain install.
"""

import sys

HIDDEN = ("scipy", "matplotlib", "transformers")


class BeforeTorchmetrics:
    @staticmethod
    def find_spec(fullname, path=None, target=None):
        if fullname == "torchmetrics":
            from lightning_utilities.core import imports

            is_installed, is_met = imports.package_available, imports.RequirementCache.__bool__
            imports.package_available = lambda name: name not in HIDDEN and is_installed(name)
            imports.RequirementCache.__bool__ = lambda own: (
                not (own.requirement or "").startswith(HIDDEN) and is_met(own)
            )


sys.meta_path.insert(0, BeforeTorchmetrics)
