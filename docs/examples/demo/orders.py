from pydantic import BaseModel

from ackwire import Message, Response, Subscriber


class Order(BaseModel):
    id: int
    item: str
    quantity: int


def on_start(subscriber: Subscriber) -> None:
    subscriber.state.stock = {"tea": 10, "teapot": 0, "cups": 24}


def on_message(message: Message, payload: Order, subscriber: Subscriber) -> None:
    stock = subscriber.state.stock
    if payload.item not in stock:
        message.respond("*TERM")
    elif stock[payload.item] < payload.quantity:
        stock[payload.item] += payload.quantity  # Restock, and come back to it.
        message.nack(delay=0.2)
    else:
        message.respond("*IN_PROGRESS")
        stock[payload.item] -= payload.quantity
        message.respond("*ACK")


def on_response(response: Response, message: Message) -> None:
    print(f"{message.text():46} {response.verb:13} {response.code} {response.code.name}")


def on_stop(subscriber: Subscriber) -> None:
    print(f"stock left: {subscriber.state.stock}")
