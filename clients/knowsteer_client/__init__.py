"""A typed client for a knowsteer server, and the evaluator built on it. It never imports torch."""

from knowsteer_client.client import AsyncClient, Client
from knowsteer_client.replies import (
    EntityScores,
    GuardReport,
    Knowledge,
    MissingReceiptError,
    ReceiptItem,
    Reply,
    ServerError,
    TokenScores,
)

__all__ = [
    "AsyncClient",
    "Client",
    "EntityScores",
    "GuardReport",
    "Knowledge",
    "MissingReceiptError",
    "ReceiptItem",
    "Reply",
    "ServerError",
    "TokenScores",
]
