"""Every flag, as frozen dataclasses."""
