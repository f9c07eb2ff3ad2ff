"""Python runs this in every process that the tests start."""

import lean_imports  # noqa: F401
