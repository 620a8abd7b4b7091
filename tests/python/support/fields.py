"""The arguments that C, and so an error message, calls by another name than their schema does."""

C_NAMES = {"is_highPrecision": "is_high_precision", "self": "input"}
