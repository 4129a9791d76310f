"""The tools of the examples: plain functions with type hints and docstrings."""

from typing import Literal

STOCK = {"keyboard": 12, "monitor": 0, "cable": 40}


def stock(item: Literal["keyboard", "monitor", "cable"]) -> int:
    """How many of an item are in stock."""
    return STOCK[item]


def refund(order: int, amount: float) -> str:
    """Pays money back to a customer.

    Args:
        order: The order's number.
        amount: In dollars.
    """
    return f"refunded ${amount:.2f} for order {order}"
