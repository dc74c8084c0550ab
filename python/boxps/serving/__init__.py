"""What reads exported models, and serves them."""

from boxps.serving.client import Client
from boxps.serving.definition import ServerDef
from boxps.serving.server import Server
from boxps.serving.table import ServingTable

__all__ = ["Client", "Server", "ServerDef", "ServingTable"]
