"""Parsing and writing XML."""

from typing import Any
from xml.etree.ElementTree import Element, ParseError, SubElement, fromstring, indent, tostring

from obbstack.errors import InputError
from obbstack.formats.sources import Document


def parse(document: Document) -> Element:
    text = document.text()
    if "<!ENTITY" in text:  # no label format uses them, and they can expand without bound
        raise InputError(f"{document.where}: XML entity declarations are not accepted")
    try:
        return fromstring(text.lstrip())
    except ParseError as error:
        raise InputError(f"{document.where}: not valid XML: {error}") from None


def required(element: Element, path: str) -> str:
    text = element.findtext(path)
    if text is None:
        raise KeyError(path)
    return text.strip()


def append(parent: Element, tag: str, content: Any) -> Element:
    """Add a child that holds text, or a mapping of further children."""
    child = SubElement(parent, tag)
    if isinstance(content, dict):
        for name, value in content.items():
            append(child, name, value)
    else:
        child.text = str(content)
    return child


def serialise(root: Element) -> str:
    indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{tostring(root, "unicode")}\n'
