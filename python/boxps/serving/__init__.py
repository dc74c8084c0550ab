"""What reads exported models, and serves them."""

from boxps.serving._client import Client
from boxps.serving._definition import ServerDef
from boxps.serving._server import Server
from boxps.serving._table import ServingTable

__all__ = ["Client", "Server", "ServerDef", "ServingTable"]
