"""MQTT 3.1.1 and 5 for ackwire."""

from ackwire_mqtt.broker import MqttBroker

__all__ = ["MqttBroker"]
