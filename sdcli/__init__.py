"""Stable Diffusion from the command line, compatible with stable-diffusion.cpp's sd-cli."""

__version__ = "0.2.0"
