"""The model and the token encoding of `attention.py`, for grapheme-to-phoneme conversion."""
