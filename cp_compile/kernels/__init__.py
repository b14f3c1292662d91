"""Attention of one query buffer over one key buffer, on one device. Knows no ranks."""
