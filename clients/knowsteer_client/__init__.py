"""A typed client for a knowsteer server, and the evaluator built on it. It never imports torch."""

from knowsteer_client.client import AsyncClient, Client
from knowsteer_client.replies import (
    AnswerCheck,
    Claim,
    EntityScores,
    GuardReport,
    Knowledge,
    MissingReceiptError,
    ReceiptItem,
    Reply,
    Sentence,
    ServerError,
    Source,
    TokenScores,
)
from knowsteer_client.research import Direction, Latent

__all__ = [
    "AnswerCheck",
    "AsyncClient",
    "Claim",
    "Client",
    "Direction",
    "EntityScores",
    "GuardReport",
    "Knowledge",
    "Latent",
    "MissingReceiptError",
    "ReceiptItem",
    "Reply",
    "Sentence",
    "ServerError",
    "Source",
    "TokenScores",
]
