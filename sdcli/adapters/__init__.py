"""LoRAs and embeddings. Only `maths` needs torch."""
