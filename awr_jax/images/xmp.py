"""Edits XMP packets as text, which leaves vendors' properties byte for byte as they were."""

import re
from collections.abc import Mapping
from xml.sax.saxutils import quoteattr

NOTE_NAMESPACE = "urn:awr-jax:restore:1.0/"

_IPTC_SOURCE_TYPE = (
    'xmlns:Iptc4xmpExt="http://iptc.org/std/Iptc4xmpExt/2008-02-29/" Iptc4xmpExt:DigitalSourceType='
    '"http://cv.iptc.org/newscodes/digitalsourcetype/algorithmicallyEnhanced"'
)
_EMPTY_PACKET = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/">'
    b'<rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#"></rdf:RDF></x:xmpmeta>'
)
_RDF_END = re.compile(rb"</(\w+):RDF\s*>")
_ORIENTATION = re.compile(rb"""(tiff:Orientation(?:=["']|>))\d""")

_ANY_NAME = r"[\w.-]+"
# Patterns of the properties that refer to data outside the main image, by namespace.
_REFERENCES = {
    "http://ns.google.com/photos/1.0/camera/": r"(?:MicroVideo|MotionPhoto)\w*",
    "http://ns.google.com/photos/1.0/container/": _ANY_NAME,
    "http://ns.google.com/photos/1.0/depthmap/": _ANY_NAME,
    "http://ns.google.com/photos/1.0/image/": _ANY_NAME,
    "http://ns.google.com/photos/1.0/audio/": _ANY_NAME,
    "http://ns.google.com/photos/dd/1.0/device/": _ANY_NAME,
    "http://ns.adobe.com/hdr-gain-map/1.0/": _ANY_NAME,
    "http://ns.apple.com/HDRGainMap/1.0/": _ANY_NAME,
    "http://ns.adobe.com/xmp/note/": "HasExtendedXMP",
}


def reset_orientation(packet: bytes) -> bytes:
    return _ORIENTATION.sub(rb"\g<1>1", packet)


def remove_references(packet: bytes) -> bytes:
    """Removes what `packet` says of motion clips, gain maps, depth maps and extended XMP."""
    return _remove_properties(packet, _REFERENCES)


def add_note(packet: bytes | None, note: Mapping[str, str]) -> bytes:
    """Adds the properties `note` to `packet`, replacing any earlier note.

    It also sets IPTC's digital source type, unless `packet` has one.
    """
    packet = _remove_properties((packet or b"").rstrip(b"\0"), {NOTE_NAMESPACE: _ANY_NAME})
    if not _RDF_END.search(packet):
        packet += _EMPTY_PACKET
    attributes = [f"awr:{name}={quoteattr(value)}" for name, value in note.items()]
    if b"DigitalSourceType" not in packet:
        attributes.append(_IPTC_SOURCE_TYPE)

    def insert_description(end: re.Match[bytes]) -> bytes:
        rdf = end[1].decode()
        start = f'<{rdf}:Description {rdf}:about="" xmlns:awr="{NOTE_NAMESPACE}"'
        return f"{start} {' '.join(attributes)}/>".encode() + end[0]

    return _RDF_END.sub(insert_description, packet, count=1)


def _remove_properties(packet: bytes, patterns: Mapping[str, str]) -> bytes:
    """Removes the attributes and elements whose name matches the pattern of their namespace."""
    text = packet.decode("latin-1")
    for prefix, namespace in set(re.findall(r"""xmlns:([\w.-]+)=["']([^"']*)""", text)):
        if namespace not in patterns:
            continue
        name, value = f"{re.escape(prefix)}:{patterns[namespace]}", """(?:"[^"]*"|'[^']*')"""
        text = re.sub(rf"(?s)<({name})(?=[\s/>])(?:[^>]*/>|.*?</\1\s*>)", "", text)
        text = re.sub(rf"\s{name}\s*=\s*{value}", "", text)
        if not re.search(rf"[\s<]{re.escape(prefix)}:", text):
            text = re.sub(rf"\sxmlns:{re.escape(prefix)}={value}", "", text)
    return text.encode("latin-1")
