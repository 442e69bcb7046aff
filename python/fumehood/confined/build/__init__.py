"""Writes the layers of built images, and exports them."""
