"""Step caches: lossy ways to spare the denoiser some of its runs."""
