"""The limits on the sizes of input. docs/limits.md lists them for users."""

from domainbed_ext.errors import UserError

STEPS = 10**9
CHECKPOINTS = 10**5
TRIALS = 1000
DRAWS = 10_000
JOBS = 200_000
PARALLEL_JOBS = 10_000
BATCH_SIZE = 65_536
STAGE_STEPS = 10_000
CACHED_VIEWS = 100
LORA_RANK = 1024
IMAGE_SIDE = 2048
# A 150-megapixel image takes 600 MB to decode.
IMAGE_PIXELS = 150_000_000
# DomainNet's longest list is 6 MB.
LIST_BYTES = 256 * 2**20
MANIFEST_BYTES = 2**30
MANIFEST_LINES = 10**7
LINES_ABOVE_HEADER = 100
MANIFEST_LABELS = 100_000
MANIFEST_DOMAINS = 1000
# Protocol buffers end at 2 GiB.
ONNX_BYTES = 2 * 10**9
RECIPE_BYTES = 2**20


def check(what: str, value: int, limit: int, advice: str = "") -> None:
    """Raises UserError if a value is past its limit."""
    if value > limit:
        raise UserError(f"{what} is {value:,}, and the limit is {limit:,}. {advice}".strip())
