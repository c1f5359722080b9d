"""What the name of a member says about it."""

from collections.abc import Collection

IMAGE_EXTENSIONS = frozenset(
    [
        "jpg",
        "jpeg",
        "png",
        "webp",
        "avif",
        "heic",
        "heif",
        "bmp",
        "tif",
        "tiff",
        "ppm",
        "pgm",
        "pbm",
    ]
)
VIDEO_EXTENSIONS = frozenset(
    [
        "mp4",
        "m4v",
        "mov",
        "mkv",
        "webm",
        "avi",
        "gif",
        "apng",
        "mpg",
        "mpeg",
        "ts",
        "mts",
        "flv",
        "wmv",
        "ogv",
    ]
)
TENSOR_EXTENSIONS = frozenset(["safetensors", "npy", "npz", "pt", "pth"])

CAPTION = "txt"
COLUMNS = "json"
# Unless the user says otherwise, these share the frames and geometry of the main member.
ALIGNED = ("control", "mask", "depth", "pose", "edge", "seg", "normal", "hdmap", "lidar")


def extension(member: str) -> str:
    """`control.MP4` and `control.mp4.gz` give `mp4`."""
    return member.lower().removesuffix(".gz").rpartition(".")[2]


def field_name(member: str) -> tuple[str, int | None]:
    """Where a member appears in a decoded sample, and its place if that is a list.

    `control.mp4` gives `("control", None)`, `subject.2.jpg` gives `("subject", 2)`, and a bare
    `cls` gives `("cls", None)`.
    """
    name = member.removesuffix(".gz")
    stem = name.rpartition(".")[0] or name
    head, _, place = stem.rpartition(".")
    return (head, int(place)) if head and place.isascii() and place.isdigit() else (stem, None)


def is_named(member: str, names: Collection[str]) -> bool:
    """Whether `names` has this member, in full (`control.mp4`) or as its field (`control`)."""
    return member in names or field_name(member)[0] in names
