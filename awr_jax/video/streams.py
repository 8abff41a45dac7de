"""Creates an output video's streams and tags from those of its source."""

import io
from collections.abc import Iterator, Mapping
from fractions import Fraction

import av
import numpy as np
from av.codec.codec import find_best_pix_fmt_of_list
from av.container import InputContainer, OutputContainer
from av.stream import Discard, Stream
from av.video.reformatter import ColorRange, Colorspace

# Codecs by container. The input's codec is used if it is listed, and otherwise the first.
_CODECS = {
    "mp4": ("h264", "hevc", "vp9"),
    "ipod": ("h264",),
    "mov": ("h264", "hevc", "prores"),
    "matroska": ("h264", "hevc", "vp9", "prores", "ffv1"),
    "webm": ("vp9",),
    "avi": ("mpeg4", "ffv1"),
    "mpegts": ("h264", "hevc"),
}
# Visually lossless settings.
_ENCODERS = {
    "h264": ("libx264", {"crf": "16", "preset": "fast"}),
    "hevc": ("libx265", {"crf": "18", "preset": "fast", "x265-params": "log-level=error"}),
    "vp9": ("libvpx-vp9", {"crf": "18", "b": "0", "cpu-used": "4", "row-mt": "1"}),
    "mpeg4": ("mpeg4", {"qmin": "1", "qmax": "2", "b": "20M", "bt": "20M"}),
    "prores": ("prores_ks", {}),
    "ffv1": ("ffv1", {}),
}
_SIDE_DATA_LABELS = {
    "MASTERING_DISPLAY_METADATA": "HDR mastering data",
    "CONTENT_LIGHT_LEVEL": "content light level (MaxCLL)",
    "AMBIENT_VIEWING_ENVIRONMENT": "ambient viewing environment",
    "DYNAMIC_HDR_VIVID": "HDR Vivid data",
    "DYNAMIC_HDR_PLUS": "HDR10+ data",
    "DOVI_METADATA": "Dolby Vision data",
    "A53_CC": "closed captions",
    "SPHERICAL": "360° projection",
    "STEREO3D": "stereo layout",
    "ICC_PROFILE": "ICC profile",
}
# The output has no alpha, and the other two are written only where the container defines them.
_UNCOPIED_TAGS = ("alpha_mode", "stereo_mode", "xmp")


def get_bit_depth(frame: av.VideoFrame) -> int:
    return max(component.bits for component in frame.format.components)


def add_encoder(
    output: OutputContainer, source: av.VideoStream, first_frame: av.VideoFrame
) -> av.VideoStream:
    """Adds a stream with the timing, size, bit depth, color tags and rotation of `source`."""
    choices = _CODECS[output.format.name]
    source_codec = source.cctx.codec.canonical_name
    codec, options = _ENCODERS[source_codec if source_codec in choices else choices[0]]
    source_frame_rate = source.average_rate or source.guessed_rate or Fraction(25)
    frame_rate = Fraction(source_frame_rate.numerator, source_frame_rate.denominator)
    # AVI stores one index entry per tick of the time base.
    time_base = (
        1 / frame_rate.limit_denominator(1001) if output.format.name == "avi" else source.time_base
    )
    stream = output.add_stream(codec, frame_rate, options, time_base=time_base)
    assert isinstance(stream, av.VideoStream)
    stream.cctx.width, stream.cctx.height = first_frame.width, first_frame.height
    stream.cctx.pix_fmt = _select_pixel_format(stream, first_frame)
    assert stream.cctx.format is not None
    stream.cctx.thread_type = "AUTO"
    stream.disposition = source.disposition
    stream.cctx.flags |= av.codec.context.Flags.frame_duration
    for tag in ("color_range", "color_primaries", "color_trc", "colorspace"):
        setattr(stream.cctx, tag, getattr(first_frame, tag))
    if first_frame.format.is_rgb and not stream.cctx.format.is_rgb:
        stream.cctx.colorspace, stream.cctx.color_range = Colorspace.ITU709, ColorRange.MPEG
    if codec == "mpeg4":  # It stores no range, and players assume limited range.
        stream.cctx.color_range = ColorRange.MPEG
    if output.format.name in ("matroska", "webm") and "stereo_mode" in source.metadata:
        stream.metadata["stereo_mode"] = source.metadata["stereo_mode"]
    if source.sample_aspect_ratio:
        stream.cctx.sample_aspect_ratio = source.sample_aspect_ratio
    if matrix := first_frame.side_data.get("DISPLAYMATRIX"):
        stream.set_display_matrix(np.frombuffer(bytes(matrix), np.int32).tolist())
    if codec == "libx265" and output.format.name in ("mp4", "mov"):
        stream.cctx.codec_tag = "hvc1"  # Apple's players refuse the default tag.
    return stream


def add_stream_copy(output: OutputContainer, source: Stream) -> Stream | None:
    """Adds a stream for the packets of `source`. Returns None if `output` cannot store it."""
    if source.type == "data" and source.name is None:
        return None  # MOV would take it, but without the codec tag that identifies it.
    try:  # FFmpeg checks codec support only when it writes the header.
        with av.open(io.BytesIO(), "w", format=output.format.name) as probe:
            probe.add_stream_from_template(source, opaque=True)
            probe.start_encoding()
    except (av.FFmpegError, ValueError):
        return None
    stream = output.add_stream_from_template(source, opaque=True)
    stream.disposition = source.disposition
    return stream


def is_generated_by_muxer(stream: Stream) -> bool:
    """Returns whether `stream` is an MP4 chapter or timecode track, which FFmpeg regenerates."""
    is_chapters = stream.discard == Discard.all
    return stream.type == "data" and (is_chapters or "timecode" in stream.metadata)


def copy_tags(source: InputContainer, output: OutputContainer, streams: dict[int, Stream]) -> None:
    output.metadata.update(_select_tags(source.metadata))
    output.set_chapters(source.chapters())
    for index, stream in streams.items():
        stream.metadata.update(_select_tags(source.streams[index].metadata))
    if any("." in key for key in source.metadata):  # Such as com.apple.quicktime.location.
        output.container_options["movflags"] = "use_metadata_tags"


def list_dropped_features(
    source: av.VideoStream, first_frame: av.VideoFrame, stream: av.VideoStream
) -> Iterator[str]:
    """Yields the features of `source` and its `first_frame` that the output `stream` lacks."""
    side_data_types = {side_data.type.name for side_data in first_frame.side_data.values()}
    if "stereo_mode" in stream.metadata:
        side_data_types.discard("STEREO3D")
    yield from (label for name, label in _SIDE_DATA_LABELS.items() if name in side_data_types)
    # FFmpeg's VP9 decoder ignores alpha, which only a tag then shows.
    has_alpha_tag = any(key.lower() == "alpha_mode" for key in source.metadata)
    if has_alpha_tag or any(component.is_alpha for component in first_frame.format.components):
        yield "transparency"
    if first_frame.interlaced_frame:
        yield "interlacing flag"
    assert stream.cctx.format is not None
    bit_depth = stream.cctx.format.components[0].bits
    if stream.cctx.name == "prores_ks" and stream.cctx.format.chroma_width(2) == 2:
        bit_depth = 12  # ProRes 4444 is a 12-bit format, whatever the encoder's input.
    if bit_depth < get_bit_depth(first_frame):
        yield f"{get_bit_depth(first_frame)}-bit depth"


def _select_tags(tags: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in tags.items() if key.lower() not in _UNCOPIED_TAGS}


def _select_pixel_format(stream: av.VideoStream, first_frame: av.VideoFrame) -> str:
    """Returns the encoder's closest pixel format that supports the size of `first_frame`."""
    has_odd_size = first_frame.width % 2 or first_frame.height % 2
    formats = [
        candidate
        for candidate in stream.cctx.codec.video_formats or ()
        if not (has_odd_size and candidate.chroma_width(2) == 1)
    ]
    best, _ = find_best_pix_fmt_of_list(formats, first_frame.format)
    assert best is not None
    return best.name
