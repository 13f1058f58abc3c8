"""Masks as sparse sets of bits, so that work on a class costs by its size and not the image's."""
