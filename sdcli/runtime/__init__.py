"""Devices, and getting weights onto them."""
