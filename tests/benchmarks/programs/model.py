"""The order as a model, for handlers that have their payload validated."""

from pydantic import BaseModel


class Line(BaseModel):
    sku: str
    quantity: int
    price: float


class Order(BaseModel):
    id: int
    customer: str
    paid: bool
    lines: list[Line]
    note: str
