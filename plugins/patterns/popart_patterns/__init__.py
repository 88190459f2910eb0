"""The built-in patterns."""
