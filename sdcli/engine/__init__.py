"""The render loop."""
