from fractions import Fraction

import av
import numpy as np
import pytest

from awr_jax.images.color import ColorSpace, convert_to_srgb
from awr_jax.images.rgb import resize_image
from awr_jax.video.transcoding import open_video, to_upright_rgb, write_video
from tests.fakes import FAKE_DIGEST, FakeRestorer, run_restore

SUBTITLES = "1\n00:00:00,000 --> 00:00:00,400\nGPS(46.84, -91.99)\n"
TAGS = ("colorspace", "color_range", "color_primaries", "color_trc")


def create_scene(seed, height=48, width=64):
    cells = np.random.default_rng(seed).integers(60, 200, (3, width // 16, 3), dtype=np.uint8)
    return resize_image(cells, height, width)


def write_test_video(
    path,
    codec="libx264",
    pixel_format="yuv420p",
    *,
    size=(48, 64),
    tags=(),
    times=range(12),
    **extras,
):
    """Writes a short clip. `extras` may add audio, rotation, subtitles or tags."""
    with av.open(str(path), "w", options=extras.get("options", {})) as file:
        file.metadata.update(extras.get("metadata", {}))
        frame_rate, x265_params = extras.get("frame_rate", 25), extras.get("x265", "")
        options = {"x265-params": f"log-level=none{x265_params}"} if codec == "libx265" else {}
        video = file.add_stream(
            codec, frame_rate, options, height=size[0], width=size[1], pix_fmt=pixel_format
        )
        video.metadata.update(extras.get("stream_metadata", {}))
        for tag, value in zip(TAGS, tags, strict=False):
            setattr(video.codec_context, tag, value)
        if "rotation" in extras:
            video.set_display_rotation(extras["rotation"])
        audio = extras.get("audio") and file.add_stream(extras["audio"], 48000, layout="mono")
        if extras.get("subtitles"):
            path.with_suffix(".txt").write_text(SUBTITLES)
            with av.open(str(path.with_suffix(".txt"))) as text:
                track = file.add_stream_from_template(text.streams[0])
                packet = next(text.demux())
                packet.stream = track
                file.mux(packet)
        for time in times:
            frame = av.VideoFrame.from_ndarray(np.roll(create_scene(0, *size), time, axis=0))
            frame = frame.reformat(format=pixel_format)
            frame.pts, frame.time_base = time, Fraction(1, frame_rate)
            file.mux(video.encode(frame))
        file.mux(video.encode())
        if audio:
            tone = np.sin(np.arange(23040, dtype=np.float32) / 9)[None] / 2
            sound = av.AudioFrame.from_ndarray(tone, "fltp", "mono")
            sound.sample_rate, sound.pts = 48000, 0
            file.mux(audio.encode(sound) + audio.encode())
    return path


def decode_frames(path):
    with av.open(str(path)) as file:
        return list(file.decode(video=0))


def read_packets(path, stream_type):
    with av.open(str(path)) as file:
        return [
            bytes(packet)
            for packet in file.demux()
            if packet.stream.type == stream_type and packet.size
        ]


def rewrite_video(source, output, strip_metadata=False):
    """Re-encodes `source` as `output`, and returns the names of the dropped features."""
    video = open_video(source)
    return write_video(video, output, lambda rgb, _: rgb, note={}, strip_metadata=strip_metadata)


def read_duration(path):
    with av.open(str(path)) as file:
        return file.duration / av.time_base


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format", "tags", "audio"),
    [
        ("a.MP4", "libx264", "yuv420p", (1, 1, 1, 1), "aac"),
        ("a.mp4", "libx264", "yuvj420p", (5, 2, 5, 6), "aac"),
        ("a.mov", "libx265", "yuv420p10le", (9, 1, 9, 18), "pcm_s16le"),
        ("a.mov", "prores_ks", "yuv422p10le", (1, 1, 1, 1), "aac"),
        ("a.webm", "libvpx-vp9", "yuv420p", (1, 2, 1, 1), "libopus"),
        ("a.mkv", "ffv1", "bgr0", (), "flac"),
        ("a.avi", "mpeg4", "yuv420p", (), "pcm_s16le"),
        ("a.mts", "libx264", "yuv420p", (1, 1, 1, 1), "ac3"),
    ],
)
def test_timing_audio_depth_and_color_are_preserved(
    tmp_path, name, codec, pixel_format, tags, audio
):
    source = write_test_video(tmp_path / name, codec, pixel_format, tags=tags, audio=audio)
    assert run_restore([source], tmp_path / "out").written
    output = tmp_path / "out" / name
    assert read_packets(output, "audio") == read_packets(source, "audio") != []
    assert read_duration(output) == pytest.approx(read_duration(source), abs=0.01)
    for before, after in zip(decode_frames(source), decode_frames(output), strict=True):
        assert (after.time, after.format.name) == (before.time, before.format.name)
        assert all(getattr(after, tag) == getattr(before, tag) for tag in TAGS[: len(tags)])
        # In the stored color space, where a wrong matrix or range cannot cancel out.
        stored = {"format": "yuv444p", "channel_last": True}
        error = after.to_ndarray(**stored) - before.to_ndarray(**stored).astype(int)
        assert np.abs(error).mean() < 3
        assert np.abs(error.mean(axis=(0, 1))).max() < 1


def test_avi_with_reordered_frames_gets_uniform_timestamps(tmp_path):
    run_restore([write_test_video(tmp_path / "a.avi")], tmp_path / "out", file_format="mkv")
    assert [frame.pts for frame in decode_frames(tmp_path / "out/a.mkv")] == list(range(0, 480, 40))


@pytest.mark.parametrize(
    ("name", "codec", "pixel_format"),
    [("a.avi", "mjpeg", "yuvj422p"), ("a.mpg", "mpeg2video", "yuv420p")],
)
def test_legacy_formats_preserve_levels_and_start_at_zero(tmp_path, name, codec, pixel_format):
    (result,) = run_restore(
        [write_test_video(tmp_path / name, codec, pixel_format)], tmp_path / "out"
    ).written
    before, after = decode_frames(result.job.source)[0], decode_frames(result.job.output)[0]
    assert after.time == 0
    assert to_upright_rgb(after, 0).std() == pytest.approx(
        to_upright_rgb(before, 0).std(), rel=0.03
    )


def test_variable_timestamps_and_odd_sizes_are_preserved(tmp_path):
    source = write_test_video(tmp_path / "a.mkv", "mpeg4", size=(33, 47), times=[0, 1, 5, 6, 20])
    run_restore([source], tmp_path / "out", file_format="mp4")
    result = decode_frames(tmp_path / "out/a.mp4")
    assert [frame.time for frame in result] == [0, 0.04, 0.2, 0.24, 0.8]
    assert (result[0].height, result[0].width) == (33, 47)


def test_rotated_video_is_restored_upright_and_preserves_rotation(tmp_path):
    source, restorer = write_test_video(tmp_path / "a.mp4", rotation=-90), FakeRestorer()
    run_restore([source], tmp_path / "out", restorer)
    clockwise = np.rot90(create_scene(0), -1).astype(int)
    assert np.abs(restorer.inputs[0] - clockwise).mean() < 5
    first = decode_frames(tmp_path / "out/a.mp4")[0]
    assert (first.rotation, first.width) == (-90, 64)
    assert np.abs(to_upright_rgb(first, -90) - clockwise).mean() < 5


@pytest.mark.parametrize("strip", [False, True])
def test_gps_metadata_is_preserved_unless_stripped(tmp_path, strip):
    input_directory, output_directory = tmp_path / "in", tmp_path / "out"
    input_directory.mkdir()
    write_test_video(input_directory / "a.mkv", subtitles=True, audio="aac")
    write_test_video(input_directory / "b.mp4", metadata={"location": "+46.8400-091.9900/"})
    key, options = "com.apple.quicktime.location.ISO6709", {"movflags": "use_metadata_tags"}
    write_test_video(input_directory / "c.mov", metadata={key: "+46.84-091.99/"}, options=options)
    (input_directory / "b.SRT").write_text(SUBTITLES)
    assert not run_restore([input_directory], output_directory, strip_metadata=strip).failed
    assert read_packets(output_directory / "a.mkv", "subtitle") == (
        [] if strip else [b"GPS(46.84, -91.99)"]
    )
    assert read_packets(output_directory / "a.mkv", "audio")
    assert (output_directory / "b.SRT").exists() != strip
    for name in ("b.mp4", "c.mov"):
        with av.open(str(output_directory / name)) as file:
            assert ("+46.84" in str(file.metadata)) != strip
    assert not run_restore([input_directory], output_directory, strip_metadata=strip).written


@pytest.mark.parametrize("suffix", [".mp4", ".mov"])
def test_subtitles_timecode_and_chapters_are_preserved(tmp_path, suffix):
    source, output, tick = tmp_path / f"a{suffix}", tmp_path / f"b{suffix}", Fraction(1, 25)
    with av.open(str(source), "w") as file:
        video = file.add_stream("libx264", 25, width=64, height=48)
        video.metadata["timecode"] = "01:00:00:00"
        file.set_chapters([{"id": 1, "start": 0, "end": 1, "time_base": tick, "metadata": {}}])
        line = av.Packet(b"\0\3GPS")
        line.stream = file.add_mux_stream("mov_text", time_base=tick)
        line.pts, line.dts, line.duration, line.time_base = 0, 0, 1, tick
        file.mux(
            [line, *video.encode(av.VideoFrame.from_ndarray(create_scene(0))), *video.encode()]
        )
    assert not rewrite_video(source, output)
    assert b"\0\3GPS" in read_packets(output, "subtitle")
    with av.open(str(output)) as file:
        assert file.streams.video[0].metadata["timecode"] == "01:00:00:00"
        assert len(file.chapters()) == 1


def test_unsupported_track_is_reported(tmp_path):
    source = write_test_video(tmp_path / "a.mkv", subtitles=True)
    dropped = rewrite_video(source, tmp_path / "b.mp4")
    assert dropped == ["subtitle track 1 (srt)"]
    assert len(decode_frames(tmp_path / "b.mp4")) == 12


@pytest.mark.parametrize("name", ["a.mp4", "fast.mp4", "a.mkv"])
def test_truncated_video_fails_before_restoring(tmp_path, name):
    options = {"movflags": "faststart"} if "fast" in name else {}
    source, restorer = (
        write_test_video(tmp_path / name, "mpeg4", times=range(60), options=options),
        FakeRestorer(),
    )
    source.write_bytes(source.read_bytes()[: source.stat().st_size * 2 // 3])
    assert run_restore([source], tmp_path / "out", restorer).failed
    assert not restorer.inputs
    assert not list((tmp_path / "out").iterdir())


def test_stripping_again_removes_the_copied_flight_log(tmp_path, caplog):
    source, log = write_test_video(tmp_path / "a.mp4"), tmp_path / "out/a.SRT"
    source.with_suffix(".SRT").write_text(SUBTITLES)
    run_restore([source], tmp_path / "out")
    assert run_restore([source], tmp_path / "out", strip_metadata=True).failed
    assert log.read_text() == SUBTITLES
    assert run_restore([source], tmp_path / "out", strip_metadata=True, overwrite=True).written
    assert not log.exists()

    log.write_text("not written by awr")
    run_restore([source], tmp_path / "out", strip_metadata=True, overwrite=True)
    assert log.exists() and "a.SRT may hold positions" in caplog.text


@pytest.mark.parametrize(("name", "codec"), [("a.wmv", "wmv2"), ("a.flv", "flv")])
def test_time_lapse_without_frame_durations_is_restored(tmp_path, name, codec):
    source = write_test_video(tmp_path / name, codec, times=range(6), frame_rate=1)
    assert run_restore([source], tmp_path / "out").written
    assert [frame.time for frame in decode_frames(tmp_path / "out/a.mkv")] == list(range(6))


@pytest.mark.parametrize(("size", "matrix"), [((16, 1280), "ITU709"), ((16, 64), "ITU601")])
def test_untagged_video_gets_the_matrix_that_players_assume(tmp_path, size, matrix):
    color, restorer = np.full((*size, 3), (200, 60, 40), np.uint8), FakeRestorer()
    with av.open(str(tmp_path / "a.mkv"), "w") as file:
        stream = file.add_stream("ffv1", 25, height=size[0], width=size[1], pix_fmt="yuv444p")
        yuv = av.VideoFrame.from_ndarray(color).reformat(format="yuv444p", dst_colorspace=matrix)
        yuv.colorspace = 2
        file.mux(stream.encode(yuv) + stream.encode())
    assert decode_frames(tmp_path / "a.mkv")[0].colorspace == 2
    run_restore([tmp_path / "a.mkv"], tmp_path / "out", restorer)
    assert np.abs(restorer.inputs[0] - color.astype(int)).max() <= 2
    assert np.median(decode_frames(tmp_path / "out/a.mkv")[0].to_ndarray() - yuv.to_ndarray()) == 0


def test_pq_video_reaches_the_network_as_srgb(tmp_path):
    source = write_test_video(tmp_path / "a.mkv", "ffv1", "yuv444p10le", tags=(9, 1, 9, 16))
    restorer, rgb = FakeRestorer(), to_upright_rgb(decode_frames(source)[0], 0)
    run_restore([source], tmp_path / "out", restorer)
    np.testing.assert_array_equal(restorer.inputs[0], convert_to_srgb(rgb, ColorSpace(9, 16)))


@pytest.mark.parametrize(("name", "dropped"), [("b.mkv", []), ("b.mp4", ["stereo layout"])])
def test_stereo_layout_is_reported_only_if_dropped(tmp_path, name, dropped):
    source = write_test_video(tmp_path / "a.mkv", stream_metadata={"stereo_mode": "left_right"})
    assert rewrite_video(source, tmp_path / name, strip_metadata=True) == dropped
    assert bool(decode_frames(tmp_path / name)[0].side_data.get("STEREO3D")) != bool(dropped)


def test_prores_4444_depth_is_not_reported_as_dropped(tmp_path):
    source = write_test_video(tmp_path / "a.mov", "prores_ks", "yuv444p10le", times=[0])
    assert rewrite_video(source, tmp_path / "b.mov") == []
    assert decode_frames(tmp_path / "b.mov")[0].format.name == "yuv444p12le"


def test_max_cll_is_reported_as_dropped(tmp_path):
    source = write_test_video(tmp_path / "a.mp4", "libx265", times=[0], x265=":max-cll=1000,400")
    assert rewrite_video(source, tmp_path / "b.mp4") == ["content light level (MaxCLL)"]


def test_dropped_vp9_alpha_is_reported_and_its_tag_removed(tmp_path):
    source = write_test_video(tmp_path / "a.webm", "libvpx-vp9", "yuva420p", times=[0])
    assert rewrite_video(source, tmp_path / "b.webm") == ["transparency"]
    with av.open(str(tmp_path / "b.webm")) as file:
        assert "alpha_mode" not in str(file.streams.video[0].metadata).lower()


@pytest.mark.parametrize("name", ["a.mp4", "a.mov", "a.mkv"])
def test_restored_video_has_the_xmp_note_and_an_unchanged_one_is_copied(tmp_path, name):
    source = write_test_video(tmp_path / name, times=[0, 1])
    run_restore([source], tmp_path / "restored")
    with av.open(str(tmp_path / "restored" / name), options={"export_xmp": "1"}) as file:
        assert f'awr:WeightsDigest="{FAKE_DIGEST}"' in str(file.metadata)
    run_restore([source], tmp_path / "unchanged", FakeRestorer(np.copy))
    assert (tmp_path / "unchanged" / name).read_bytes() == source.read_bytes()
