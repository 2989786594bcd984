"""Copies, and the tiles that other moves borrow from them."""
