"""The kinds of block that a layer is made of, one to a file. `base.py` says what each must provide."""
