"""Reads the transfer function of an ICC profile, and creates a profile for a color space."""

import math
import struct

import numpy as np

from awr_jax.images.color import ColorSpace, compute_xyz_matrix, decode_to_sdr_light

_HEADER_BYTES = 128
_D50 = np.array([0.9642, 1.0, 0.8249])
_BRADFORD = np.array(
    [[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]]
)


def parse_icc_profile(profile: bytes) -> ColorSpace:
    """Returns the code points of `profile`, or else the gamma that matches its curve at 0.5."""
    try:
        [tag_count] = struct.unpack_from(">I", profile, _HEADER_BYTES)
        entries = struct.iter_unpack(">4sII", profile[_HEADER_BYTES + 4 :][: 12 * tag_count])
        tags = {name: slice(offset, offset + size) for name, offset, size in entries}
        if b"cicp" in tags:
            return ColorSpace(*profile[tags[b"cicp"]][8:10])
        curve = profile[tags.get(b"gTRC") or tags[b"kTRC"]]
        gamma = _estimate_gamma(curve)
    except (struct.error, KeyError, ValueError):  # A lookup-table profile, or a damaged one.
        return ColorSpace()
    return ColorSpace(gamma=gamma if gamma > 0 else None)


def create_icc_profile(color_space: ColorSpace, is_gray: bool) -> bytes:
    """Returns a version 4.4 display profile, for a format that has no other color tags.

    The `cicp` tag identifies HDR. A viewer that ignores it applies the tone-mapped curves.
    """
    matrix = compute_xyz_matrix(color_space)
    cone_gains = (_BRADFORD @ _D50) / (_BRADFORD @ matrix.sum(axis=1))
    adaptation = np.linalg.solve(_BRADFORD, cone_gains[:, None] * _BRADFORD)
    table = decode_to_sdr_light(np.linspace(0, 1, 1025), color_space)
    curve = (
        b"curv" + struct.pack(">4xI", len(table)) + np.rint(65535 * table).astype(">u2").tobytes()
    )
    tags = {
        b"desc": _pack_text("Converted from CICP or PNG color tags"),
        b"cprt": _pack_text("No copyright"),
        b"wtpt": _pack_numbers(b"XYZ ", _D50),
        b"chad": _pack_numbers(b"sf32", adaptation),
    }
    if is_gray:
        tags[b"kTRC"] = curve
    else:
        for channel, xyz in zip((b"r", b"g", b"b"), (adaptation @ matrix).T, strict=True):
            tags |= {channel + b"XYZ": _pack_numbers(b"XYZ ", xyz), channel + b"TRC": curve}
        if color_space.has_code_points:
            tags[b"cicp"] = b"cicp" + struct.pack(">4x4B", *color_space[:2], 0, 1)

    tag_table, content = struct.pack(">I", len(tags)), b""
    start = _HEADER_BYTES + 4 + 12 * len(tags)
    for name, tag in tags.items():
        tag_table += struct.pack(">4sII", name, start + len(content), len(tag))
        content += tag + bytes(-len(tag) % 4)
    header = struct.pack(
        ">I4xI4s4s4s6H4s28x12s48x",
        *(start + len(content), 0x04400000, b"mntr", b"GRAY" if is_gray else b"RGB ", b"XYZ "),
        *(2000, 1, 1, 0, 0, 0, b"acsp", tags[b"wtpt"][8:]),
    )
    return header + tag_table + content


def _estimate_gamma(curve: bytes) -> float:
    if curve.startswith(b"para"):
        return int(struct.unpack_from(">i", curve, 12)[0]) / 65536
    [count] = struct.unpack_from(">I", curve, 8)
    table = np.frombuffer(curve, ">u2", count, 12)
    if count < 2:
        return float(table[0] / 256) if count else 1.0
    return math.log(np.interp(0.5, np.linspace(0, 1, count), table / 65535), 0.5)


def _pack_numbers(tag_type: bytes, numbers: np.ndarray) -> bytes:
    return tag_type + bytes(4) + np.rint(65536 * numbers).astype(">i4").tobytes()


def _pack_text(text: str) -> bytes:
    return (
        b"mluc"
        + struct.pack(">4xII4sII", 1, 12, b"enUS", 2 * len(text), 28)
        + text.encode("utf-16-be")
    )
