"""Any text as one segment of a path, and back."""

from urllib.parse import quote, unquote


def node_name(text: str) -> str:
    escaped = quote(text, safe=":@=,")
    return escaped if escaped.strip(".") else "%" + escaped


def text_of(name: str) -> str:
    return unquote(name) if name.strip("%.") else name[1:]
