"""Lets `import popart.testing` reach the module that a plugin exports under that name."""

from popart.registry import registry

registry.forward(__name__)
