"""PopART's Python API. These classes only translate to core's own."""

from popart.errors import PopartError as popart_exception

__all__ = ["popart_exception"]
