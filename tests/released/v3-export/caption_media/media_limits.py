"""The largest media that is read. Each limit is checked before the memory or time is spent."""

MAX_PICTURE_PIXELS = 175_000_000  # Just under the point where Pillow refuses a picture by itself.
MAX_FRAME_PIXELS = 40_000_000  # 8K video has 33 million, and a decoder holds several frames.
MAX_FRAMES = 250_000
MAX_ANIMATION_PIXELS = 10_000_000_000  # Each frame is drawn over the last, so none can be skipped.
MAX_STREAM_BYTES = 2**30
SILENCE_SECONDS = 30.0
DOWNLOAD_SECONDS = 300.0


class Refusal(ValueError):
    """Why some media cannot be read. `media.py` adds the file's name."""


def reason_of(error: Refusal | OSError) -> str:
    if isinstance(error, Refusal):
        return str(error)
    if isinstance(error, FileNotFoundError | NotADirectoryError):
        return "the file does not exist; check the path"
    return f"it cannot be read ({error.strerror or error}); check the path and its permissions"


def truncated(kind: str) -> Refusal:
    return Refusal(f"the {kind} is truncated; copy or download it again")


def check_picture_size(width: int, height: int) -> None:
    _check_size("the picture is", width, height, MAX_PICTURE_PIXELS)


def check_frame_size(width: int, height: int) -> None:
    _check_size("its frames are", width, height, MAX_FRAME_PIXELS)


def check_frame_count(frames: int) -> None:
    if frames > MAX_FRAMES:
        raise Refusal(f"it has more frames than the limit of {MAX_FRAMES:,}; cut it into shorter clips")


def check_animation_size(width: int, height: int, frames: int) -> None:
    check_frame_size(width, height)
    check_frame_count(frames)
    if width * height * frames > MAX_ANIMATION_PIXELS:
        raise Refusal(
            f"its frames together have more pixels than the limit of {MAX_ANIMATION_PIXELS:,}; "
            "shorten it, scale it down or convert it to MP4"
        )


def _check_size(subject: str, width: int, height: int, limit: int) -> None:
    if width * height > limit:
        raise Refusal(f"{subject} {width}x{height}, over the limit of {limit:,} pixels; scale it down")
