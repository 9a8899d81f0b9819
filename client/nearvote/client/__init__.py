"""Clients for a nearvote server, with the arguments, results and errors of `Index`.

`exchanges` turns a call into requests and their replies into results, and `changes` does so for writes. `blocking` and
`asynchronous` only move those messages, over the channel that `channels` opens, where small calls share
`lines`.
"""

from nearvote.client.asynchronous import AsyncClient
from nearvote.client.blocking import Client
from nearvote.client.channels import Tls

__all__ = ["AsyncClient", "Client", "Tls"]
