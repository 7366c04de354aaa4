"""Rewrites of the float graph that keep its result. `order.py` lists them."""
