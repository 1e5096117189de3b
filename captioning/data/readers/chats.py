"""Reads chats about a picture: LLaVA's and ShareGPT's conversations, and OpenAI's messages."""

import re
from typing import Any, NamedTuple

from gridlstm.captioning.data.readers.nesting import unpacked
from gridlstm.captioning.data.readers.records import lookup

_ANSWERING = ("gpt", "assistant", "model", "bot", "chatgpt", "ai")
_ROLES = (*_ANSWERING, "human", "user", "system", "developer")
_ROLE_KEYS, _CONTENT_KEYS = ("role", "from", "speaker"), ("content", "value", "parts", "text")
_PICTURE = re.compile(
    r"<img>[^<]*</img>|<\|?(?:/?image(?:[ _]?(?:\d+|pad|placeholder|here))?|vision_\w+)\|?>",
    re.IGNORECASE,
)


class Turn(NamedTuple):
    is_answer: bool
    text: str  # without the tags that stand for pictures
    shows_picture: bool


def turns_of(value: Any) -> list[Turn]:
    """Gives the turns of a chat, and none for any other value."""
    if isinstance(value := unpacked(value), dict):
        value = _as_list(value)
    if not isinstance(value, list) or not value or not _roles_and_contents(value[0]):
        return []
    said = [pair for item in value for pair in _roles_and_contents(item)]
    if not any(role in _ROLES for role, _ in said):
        return []
    return [_turn(role, content) for role, content in said]


def answers(turns: list[Turn]) -> list[str]:
    """Gives what was answered once the picture had been shown. The first is its caption."""
    shown = next((at for at, turn in enumerate(turns) if turn.shows_picture), 0)
    return [turn.text for turn in turns[shown:] if turn.is_answer and turn.text]


def _as_list(record: dict[str, Any]) -> list[Any]:
    """Hugging Face may store a list of turns as a list for each of their keys."""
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


def _turn(role: str, content: Any) -> Turn:
    texts, shows_picture = [], False
    for part in content if isinstance(content, list) else [content]:
        kind = str(lookup(part, "type") or ("image" if lookup(part, "image") else "text"))
        text = lookup(part, "text") if isinstance(part, dict) else part
        shows_picture |= "image" in kind
        if kind.endswith("text") and isinstance(text, str):
            texts.append(text)
    text, tags = _PICTURE.subn("", " ".join(texts))
    return Turn(role in _ANSWERING, text.strip(), shows_picture or tags > 0)
