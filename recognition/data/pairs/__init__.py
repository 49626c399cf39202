"""Verification sets: opening, drawing and saving them."""
