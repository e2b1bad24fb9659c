"""Measure the frame rate of `predict` with and without drawing, and its memory on a longer video.

    python -m benchmarks.video RUN VIDEO

Each rate covers a complete call, from loading the run to writing the last file, with torch already
imported. The memory is the peak RSS of a complete command. Prints Markdown tables.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

import av

from benchmarks.common import (
    describe_machine,
    format_median_range,
    print_row,
    use_temporary_directory,
)
from divalign_cli import predict
from divalign_cli.runtime.allocator import configure_malloc_thresholds

VIDEO_REPEAT_COUNT = 10


def write_repeated_video(video: Path, repeat_count: int, path: Path) -> Path:
    """Concatenate `repeat_count` copies of `video` without re-encoding, and return `path`."""
    with av.open(path, "w") as output:
        for repeat_index in range(repeat_count):
            with av.open(video) as source:
                input_stream = source.streams.video[0]
                if not repeat_index:
                    output_stream = output.add_stream_from_template(input_stream)
                timestamp_offset = repeat_index * round(
                    source.duration / av.time_base / input_stream.time_base
                )
                for packet in source.demux(input_stream):
                    if packet.dts is not None:
                        packet.pts, packet.dts = (
                            packet.pts + timestamp_offset,
                            packet.dts + timestamp_offset,
                        )
                        packet.stream = output_stream
                        output.mux(packet)
    return path


def measure_peak_memory_mb(*arguments: object) -> float:
    command = [sys.executable, "-m", "divalign_cli", "predict", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit("predict failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=lambda text: Path(text).resolve())
    parser.add_argument("video", type=lambda text: Path(text).resolve())
    parser.add_argument("--scale", help="as in predict; default: the run's input.scale")
    parser.add_argument("--rounds", type=int, default=3, help="timing rounds; 0 skips timing")
    parser.add_argument("--no-memory", action="store_true")
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    predict_options = {"run": options.run, "scale": options.scale, "device": options.device}

    def measure_frame_rate(draw: bool) -> float:
        start_time = time.perf_counter()
        return predict(options.video, draw=draw, **predict_options).frames / (
            time.perf_counter() - start_time
        )

    with use_temporary_directory():
        if not options.no_memory:  # first, since a child's peak starts at its parent's size
            cli_options = [f"--{name}={value}" for name, value in predict_options.items() if value]
            long_video = write_repeated_video(options.video, VIDEO_REPEAT_COUNT, Path("longer.mp4"))
            peaks = [
                f"{measure_peak_memory_mb(video, *cli_options):.0f}"
                for video in (options.video, long_video)
            ]
            print_row("", "The video", f"{VIDEO_REPEAT_COUNT} times as long", heading=True)
            print_row("Peak memory with drawing, MB", *peaks)
        if options.rounds:
            print(f"\n{describe_machine(options.device)}")
            configure_malloc_thresholds()  # as the command line does
            predict(
                options.video, every=100, **predict_options
            )  # warm-up: triggers the lazy imports
            rates_by_round = [
                (measure_frame_rate(False), measure_frame_rate(True)) for _ in range(options.rounds)
            ]
            print_row("", "Without drawing", "With drawing", heading=True)
            print_row(
                "Frames a second", *map(format_median_range, zip(*rates_by_round, strict=True))
            )


if __name__ == "__main__":
    main()
