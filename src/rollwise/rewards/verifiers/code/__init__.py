"""The reward `code`: a Python program against its tests."""
