"""Reads chats about a picture: LLaVA's and ShareGPT's conversations, and OpenAI's messages."""

import re
from typing import Any, NamedTuple

from gridlstm.captioning.data.readers.nested_values import deserialize
from gridlstm.captioning.data.readers.records import lookup

_ANSWER_ROLES = ("gpt", "assistant", "model", "bot", "chatgpt", "ai")
_ROLES = (*_ANSWER_ROLES, "human", "user", "system", "developer")
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "parts", "text")
_PICTURE_TAG = re.compile(
    r"<img>[^<]*</img>|<\|?(?:/?image(?:[ _]?(?:\d+|pad|placeholder|here))?|vision_\w+)\|?>",
    re.IGNORECASE,
)


class Turn(NamedTuple):
    """Holds one message of a chat."""

    is_answer: bool
    text: str  # without the tags that stand for pictures
    shows_picture: bool


def parse_turns(value: Any) -> list[Turn]:
    """Returns the turns of a chat, or an empty list for any other value."""
    if isinstance(value := deserialize(value), dict):
        value = _columns_to_turns(value)
    if not isinstance(value, list) or not value or not _roles_and_contents(value[0]):
        return []
    messages = [pair for item in value for pair in _roles_and_contents(item)]
    if not any(role in _ROLES for role, _ in messages):
        return []
    return [_parse_turn(role, content) for role, content in messages]


def answers(turns: list[Turn]) -> list[str]:
    """Returns the answers that follow the picture. The first is its caption."""
    picture_turn = next((index for index, turn in enumerate(turns) if turn.shows_picture), 0)
    return [turn.text for turn in turns[picture_turn:] if turn.is_answer and turn.text]


def _columns_to_turns(record: dict[str, Any]) -> list[Any]:
    """Makes a list of turns from Hugging Face's layout, which has a list for each key."""
    if all(isinstance(column, list) for column in record.values()):
        return [dict(zip(record, row, strict=True)) for row in zip(*record.values(), strict=False)]
    return []


def _roles_and_contents(item: Any) -> list[tuple[str, Any]]:
    """Reads one turn, or a question with its answer, as in {"user": ..., "assistant": ...}."""
    if isinstance(role := lookup(item, *_ROLE_KEYS), str):
        return [(role.strip().lower(), lookup(item, *_CONTENT_KEYS))]
    if isinstance(lookup(item, "assistant"), str):
        return [("user", lookup(item, "user", "human")), ("assistant", lookup(item, "assistant"))]
    return []


def _parse_turn(role: str, content: Any) -> Turn:
    texts, shows_picture = [], False
    for part in content if isinstance(content, list) else [content]:
        kind = str(lookup(part, "type") or ("image" if lookup(part, "image") else "text"))
        text = lookup(part, "text") if isinstance(part, dict) else part
        shows_picture |= "image" in kind
        if kind.endswith("text") and isinstance(text, str):
            texts.append(text)
    text, tags = _PICTURE_TAG.subn("", " ".join(texts))
    return Turn(role in _ANSWER_ROLES, text.strip(), shows_picture or tags > 0)
