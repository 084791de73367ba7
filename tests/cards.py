"""The fields of `tiles.Hardware` for an A100, an RTX 4090 and an H100, by their architecture."""

CARDS = {
    "sm80": (108, 163 * 1024, False),
    "sm89": (128, 99 * 1024, False),
    "sm90": (132, 227 * 1024, True),
}
