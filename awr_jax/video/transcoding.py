"""Streams a video's frames through a function, and copies its other tracks."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import filterfalse
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
from av.container import InputContainer, OutputContainer
from av.stream import Disposition, Stream
from av.video.reformatter import Interpolation
from jaxtyping import Shaped
from tqdm import tqdm

from awr_jax.errors import UserError
from awr_jax.images.color import BT709, UNSPECIFIED, ColorSpace, convert_from_srgb, convert_to_srgb
from awr_jax.images.decoding import check_size
from awr_jax.images.xmp import add_note
from awr_jax.video.streams import (
    add_encoder,
    add_stream_copy,
    copy_tags,
    get_bit_depth,
    is_generated_by_muxer,
    list_dropped_features,
)

type Frame = Shaped[np.ndarray, "height width 3"]

# Without these, the round trip through RGB darkens a frame by a level or so.
_ACCURATE_INTERPOLATION = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
)
_XMP_BOX_UUID = bytes.fromhex("be7acfcb97a942e89c71999491e3afac")
_DURATION_TOLERANCE_SECONDS = 0.25


class Video(NamedTuple):
    path: Path
    first_frame: av.VideoFrame
    frame_count: int

    @property
    def color_space(self) -> ColorSpace:
        return ColorSpace(self.first_frame.color_primaries, self.first_frame.color_trc)

    def get_first_rgb(self) -> Frame:
        """Returns the first frame as the `transform` of `write_video` receives it."""
        rgb = to_upright_rgb(self.first_frame, self.first_frame.rotation)
        return convert_to_srgb(rgb, self.color_space)


def open_video(path: Path) -> Video:
    """Demuxes all of `path` without decoding, to detect damage before any frame is restored."""
    with _open_container(path) as container:
        stream = _find_video_stream(container, path)
        check_size(path, stream.cctx.width, stream.cctx.height)
        first_frame, frame_count, end = None, 0, 0.0
        # ASF and FLV store no durations, so a frame may last as long as any interval before it.
        frame_seconds, last_start = 1 / float(stream.guessed_rate or 25), math.inf
        for packet in container.demux():
            if packet.is_corrupt:
                raise UserError(f"Cannot read {path}: it is damaged or truncated.")
            if (timestamp := packet.dts if packet.pts is None else packet.pts) is not None:
                start = float(timestamp * packet.time_base)
                seconds = float((packet.duration or 0) * packet.time_base)
                if packet.stream is stream:
                    frame_seconds, last_start = max(frame_seconds, start - last_start), start
                    seconds = seconds or frame_seconds
                end = max(end, start + seconds)
            if packet.stream is stream:
                frame_count += packet.size > 0
                first_frame = first_frame or next(iter(stream.decode(packet)), None)
        duration = (container.duration or 0) / av.time_base
        if first_frame is None or end < duration - _DURATION_TOLERANCE_SECONDS:
            raise UserError(
                f"Cannot read {path}: it ends after {end:.1f} of {duration:.1f} seconds."
            )
    _set_default_matrix(first_frame)
    return Video(path, first_frame, frame_count)


def to_upright_rgb(frame: av.VideoFrame, rotation: int) -> Frame:
    """Converts `frame` to RGB (uint16 above 8 bits) and rotates it by `rotation` degrees."""
    pixel_format = "rgb48le" if get_bit_depth(frame) > 8 else "rgb24"
    return np.rot90(
        frame.to_ndarray(format=pixel_format, interpolation=_ACCURATE_INTERPOLATION),
        round(rotation / 90),
    )


def write_video(
    video: Video,
    path: Path,
    transform: Callable[[Frame, float], Frame],
    *,
    note: Mapping[str, str],
    strip_metadata: bool,
) -> list[str]:
    """Writes `transform(srgb, seconds)` of each frame to `path`. Returns what was dropped.

    `note` holds the properties to add to the XMP, if the container can store XMP.
    """
    rotation, color_space = video.first_frame.rotation, video.color_space

    def transform_frame(frame: av.VideoFrame) -> Frame:
        rgb = to_upright_rgb(frame, rotation)
        srgb = convert_to_srgb(rgb, color_space)
        transformed = convert_from_srgb(transform(srgb, frame.time or 0.0), srgb, rgb, color_space)
        return np.rot90(transformed, -round(rotation / 90))

    with _open_container(video.path) as source, av.open(str(path.absolute()), "w") as output:
        video_stream = _find_video_stream(source, video.path)
        streams, dropped = _add_streams(source, output, video, strip_metadata)
        encoder = streams[video_stream.index]
        assert isinstance(encoder, av.VideoStream)
        dropped += list_dropped_features(video_stream, video.first_frame, encoder)

        source_xmp = source.metadata.get("xmp") or source.metadata.get("XMP", "")
        xmp = add_note(source_xmp.encode(errors="replace"), note)
        has_xmp_box = not strip_metadata and output.format.name in ("mp4", "mov", "ipod")
        if not strip_metadata and output.format.name in ("matroska", "webm"):
            output.metadata["XMP"] = xmp.decode()
        elif source_xmp and not (has_xmp_box or strip_metadata):
            dropped.append("XMP")

        decoder = _Decoder(video_stream)
        with tqdm(total=video.frame_count, unit="frame", leave=False, disable=None) as progress:
            for packet in source.demux():
                if packet.stream is video_stream:
                    for frame in decoder.decode(packet):
                        pixels = transform_frame(frame)
                        output.mux(encoder.encode(_create_output_frame(encoder, pixels, frame)))
                        progress.update()
                elif packet.stream_index in streams and packet.size:
                    packet.stream = streams[packet.stream_index]
                    output.mux(packet)
        output.mux(encoder.encode())
    if has_xmp_box:  # FFmpeg reads this top-level box, but cannot write it.
        with path.open("ab") as file:
            file.write((24 + len(xmp)).to_bytes(4) + b"uuid" + _XMP_BOX_UUID + xmp)
    return dropped


def _set_default_matrix(frame: av.VideoFrame) -> None:
    """Tags an untagged HD `frame` as BT.709, as players assume. FFmpeg would assume BT.601."""
    is_hd = frame.width >= 1280 or frame.height > 576
    if is_hd and frame.colorspace == UNSPECIFIED and not frame.format.is_rgb:
        frame.colorspace = BT709


class _Decoder:
    """Keeps the source's timestamps, and supplies those that are missing or out of order."""

    def __init__(self, stream: av.VideoStream) -> None:
        assert stream.time_base is not None
        stream.cctx.thread_type = "AUTO"
        self._stream, self._time_base = stream, stream.time_base
        self._frame_duration = max(1, round(1 / (stream.time_base * (stream.guessed_rate or 25))))
        self._last_pts: int | None = None
        self._packet_times: deque[int | None] = deque()

    def decode(self, packet: "av.Packet[Any]") -> Iterator[av.VideoFrame]:
        # AVI stores no display times: the nth frame shown takes the nth packet's DTS.
        if packet.size and self._stream.container.format.name == "avi":
            self._packet_times.append(packet.dts)
        for frame in self._stream.decode(packet):
            time = self._packet_times.popleft() if self._packet_times else frame.pts
            if time is None or (self._last_pts is not None and time <= self._last_pts):
                time = 0 if self._last_pts is None else self._last_pts + self._frame_duration
            frame.pts = self._last_pts = time
            frame.time_base = self._time_base
            frame.duration = frame.duration or self._frame_duration
            _set_default_matrix(frame)
            yield frame


def _add_streams(
    source: InputContainer, output: OutputContainer, video: Video, strip_metadata: bool
) -> tuple[dict[int, Stream], list[str]]:
    """Returns the output streams by source index, and the names of the dropped tracks."""
    video_stream = _find_video_stream(source, video.path)
    streams: dict[int, Stream] = {}
    dropped = []
    for stream in filterfalse(is_generated_by_muxer, source.streams):
        # Another video track would still show the weather; subtitles and data may hold positions.
        should_copy = stream.type == "audio" or not (strip_metadata or stream.type == "video")
        if stream is video_stream:
            streams[stream.index] = add_encoder(output, video_stream, video.first_frame)
        elif should_copy and (copy := add_stream_copy(output, stream)) is not None:
            streams[stream.index] = copy
        else:
            name = stream.metadata.get("handler_name", "").strip() or getattr(stream, "name", None)
            dropped.append(f"{stream.type} track {stream.index}" + (f" ({name})" if name else ""))
    if source.format.name in ("mpeg", "mpegts") and output.format.name != "mpegts":
        # MPEG timestamps have an arbitrary origin, which other containers play as a delay.
        output.container_options["output_ts_offset"] = f"{-(source.start_time or 0)}us"
    if not strip_metadata:
        copy_tags(source, output, streams)
    return streams, dropped


def _create_output_frame(
    encoder: av.VideoStream, pixels: Frame, source: av.VideoFrame
) -> av.VideoFrame:
    pixel_format = "rgb48le" if pixels.dtype == np.uint16 else "rgb24"
    frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=pixel_format)
    frame.colorspace = encoder.cctx.colorspace  # The matrix with which `reformat` converts.
    frame = frame.reformat(
        encoder.cctx.width,
        encoder.cctx.height,
        encoder.cctx.pix_fmt,
        interpolation=_ACCURATE_INTERPOLATION,
        dst_color_range=encoder.cctx.color_range,
    )
    frame.pts, frame.duration, frame.time_base = source.pts, source.duration, source.time_base
    return frame


def _find_video_stream(container: InputContainer, path: Path) -> av.VideoStream:
    for stream in container.streams.video:
        if stream.cctx is not None and not stream.disposition & Disposition.attached_pic:
            return stream
    raise UserError(f"Cannot read {path}: it has no video track in a known codec.")


@contextmanager
def _open_container(path: Path) -> Iterator[InputContainer]:
    # A playlist under a video's name must not make FFmpeg fetch anything.
    options = {"protocol_whitelist": "file", "export_xmp": "1"}
    try:
        with av.open(str(path.absolute()), options=options) as container:
            yield container
    except av.FFmpegError as error:
        raise UserError(f"Cannot restore {path}: {error.strerror}") from error
