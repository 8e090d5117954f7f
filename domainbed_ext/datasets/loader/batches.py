"""A run's data: its splits, its training batches and its evaluation batches.

A training batch depends on the seed and the step alone. So it is the same whether the images are on the
device or streamed, and after a resume.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.loader import augment, image_cache, source_sampling, stores
from domainbed_ext.datasets.loader.feature_store import Prefix, Wanted
from domainbed_ext.datasets.loader.row_file import Rows
from domainbed_ext.datasets.splits import Split
from domainbed_ext.errors import UserError, counted, examples
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.log import warn

_PREFETCH_DEPTH = 2
# By then every stage of CMCL has run, and been captured.
STEPS_TO_PEAK = 64
# Each batch that waits in a GPU's queue holds pinned memory on the host.
_BATCHES_AHEAD_OF_THE_GPU = 4
# Separate random streams, so that the one never shifts the other.
_TRAINING, _UNLABELED, _EVALUATION = range(3)

_Item = TypeVar("_Item")


class Batch(NamedTuple):
    """Inputs as stored. `RunData.prepare` turns them and their draws into the network's input."""

    inputs: Tensor
    labels: Tensor
    draws: Tensor | None = None


class RunData:
    def __init__(
        self,
        dataset: MultipleDomainDataset,
        splits: Sequence[Split],
        hparams: Hparams,
        device: torch.device,
        opened: bool = True,
    ) -> None:
        """Unless it is `opened`, nothing touches the device until `open` is called."""
        self.hparams, self.device, self.splits = hparams, device, list(splits)
        self.counts = [len(domain) for domain in dataset.datasets]
        self.prepare: Callable[[Tensor, Tensor | None], Tensor] = lambda inputs, draws: inputs
        self.augments = False
        self._cached: list[tuple[stores.Cached, np.ndarray]] = []
        # How many fixed views of each image stand in for the augmentation.
        self._views = 0
        self._placement = "stream"
        self._dataset = dataset
        self._peak_without_data = 0
        if isinstance(dataset, ImageDataset):
            self._open_images(dataset)
        if opened:
            self.open()

    def open(self) -> None:
        if isinstance(self.prepare, augment.Preprocessor):
            self.prepare.to(self.device)
        elif not self._cached:
            self._plain = [stores.torch_store(domain, self.device) for domain in self._dataset.datasets]

    def _open_images(self, dataset: ImageDataset) -> None:
        hparams, domains = self.hparams, dataset.index.domains
        side = hparams["image_size"]
        self.augments = hparams["data_augmentation"]
        cached = cached_images(dataset, side)
        # Left out after splitting, so that all other images keep their split.
        self.splits = [split.without(list(c.unreadable)) for split, c in zip(self.splits, cached, strict=True)]
        self.counts = [count - len(c.unreadable) for count, c in zip(self.counts, cached, strict=True)]
        self._original_sizes = [c.original_sizes for c in cached]
        if self.augments and hparams["cache_size"] not in (None, side):
            cached += open_cache(dataset, hparams["cache_size"])
        self._domains, self._pixels = domains, cached
        self._stream(cached)
        self.prepare = augment.Preprocessor(side, hparams["pixel_mean"], hparams["pixel_std"])

    def _stream(self, cached: Sequence[stores.Cached]) -> None:
        """Each domain's plain inputs, and then, if they are others, those to augment."""
        labels = [self._domains[number % len(self._domains)].labels for number in range(len(cached))]
        self._cached = [(c, np.resize(own, len(c))) for c, own in zip(cached, labels, strict=True)]
        self._use([stores.StreamedStore(c, own, self.device) for c, own in self._cached])

    def wanted_prefixes(self, sources: Sequence[int]) -> list[Wanted]:
        """In the order that `read_prefixes` takes. A target is never augmented."""
        digests = [file_digests(domain) for domain in self._domains]
        plain = [Wanted(pixels, own, [0]) for pixels, own in zip(self._pixels, digests, strict=False)]
        if not self.augments:
            return plain
        views, large = range(1, self.hparams["cached_views"] + 1), self._pixels[-len(digests) :]
        return plain + [Wanted(large[e], digests[e], views) if e in sources else plain[e] for e in range(len(digests))]

    def read_prefixes(self, prefix: Prefix, rows: Sequence[Rows]) -> None:
        """From here on, batches hold the output of the backbone's frozen blocks in place of images."""
        self._views = self.hparams["cached_views"] if self.augments else 0
        self.prepare = prefix.unpacker()
        self._stream(rows)

    def release_others(self) -> None:
        """Frees what an earlier run left on the device, unless this one reads it too."""
        stores.release_resident(but=[cached for cached, _ in self._cached])

    def place(self, placement: str) -> None:
        """Until this is called the images are streamed. Under `auto` a GPU's move once training shows what is free."""
        self._placement = placement
        if placement == "stream":
            stores.release_resident()
        elif placement == "device" or self.device.type != "cuda":
            self._settle()

    @property
    def uses_device_memory(self) -> bool:
        return self._placement == "device" or stores.holds_resident()

    def peak_memory_without_data(self) -> int:
        """Returns the most bytes that the run has had on its GPU, beside the data that is kept there."""
        beside_data = torch.cuda.max_memory_allocated(self.device) - stores.resident_bytes()
        self._peak_without_data = max(self._peak_without_data, beside_data)
        return self._peak_without_data

    def _settle(self) -> None:
        if self.device.type == "cuda":
            self.peak_memory_without_data()  # the peak so far holds none of what is about to be moved
        cached = [c for c, _ in self._cached]
        if not cached or self._placement == "stream" or not self._plain[0].prefetch:
            return
        if self._placement == "device" or stores.fits_on_device(cached, self.device):
            self._use(stores.resident_stores(self._cached, self.device))

    def _use(self, opened: list[stores.Store]) -> None:
        self._plain, self._for_cropping = opened[: len(self.splits)], opened[-len(self.splits) :]

    def training_batches(self, sources: Sequence[int], seed: int, steps: range) -> Iterator[Batch]:
        """`batch_size` images of each of the step's source domains in turn, drawn with replacement."""
        size = self.hparams["batch_size"]
        count = source_sampling.per_step(len(sources), self.hparams.get("domains_per_batch", 0))
        samplers = [self._sampler(env, self.splits[env].inner) for env in sources]

        def batch(step: int) -> Batch:
            random = np.random.default_rng([seed, _TRAINING, step])
            places = range(count) if count == len(sources) else source_sampling.sample(random, len(sources), count)
            chosen = [(sources[place], samplers[place](random, size)) for place in places]
            return self._gather(chosen, random if self.augments else None)

        yield from self._ahead(batch, steps[:STEPS_TO_PEAK])
        if later := steps[STEPS_TO_PEAK:]:
            self._settle()
            yield from self._ahead(batch, later)

    def unlabeled_batch(self, targets: Sequence[int], seed: int, step: int) -> list[Tensor]:
        """For domain adaptation. Drawn uniformly: balancing the classes would read the target's labels."""
        random = np.random.default_rng([seed, _UNLABELED, step])
        pools = [(env, self.splits[env].unlabeled) for env in targets if len(self.splits[env].unlabeled)]
        drawn = [self._plain[env].take(random.choice(pool, self.hparams["batch_size"]))[0] for env, pool in pools]
        return [self.prepare(inputs, None) for inputs in drawn]

    def evaluation_batches(
        self, env: int, positions: np.ndarray, size: int, augment_seed: Sequence[int] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Prepared (x, y). With `augment_seed`, under the training transform, as DomainBed scores sources."""

        def batch(start: int) -> Batch:
            random = None
            if self.augments and augment_seed is not None:
                random = np.random.default_rng([_EVALUATION, *augment_seed, env, start])
            return self._gather([(env, positions[start : start + size])], random)

        for inputs, labels, draws in self._ahead(batch, range(0, len(positions), size)):
            yield self.prepare(inputs, draws), labels

    def _sampler(self, env: int, pool: np.ndarray) -> Callable[[np.random.Generator, int], np.ndarray]:
        if not self.hparams["class_balanced"]:
            return lambda random, size: pool[random.integers(len(pool), size=size)]
        labels = self._plain[env].labels()[pool]
        cumulative = np.cumsum(1 / np.bincount(labels)[labels])
        return lambda random, size: pool[cumulative.searchsorted(random.random(size) * cumulative[-1])]

    def _gather(self, chosen: Sequence[tuple[int, np.ndarray]], random: np.random.Generator | None) -> Batch:
        source = self._plain if random is None else self._for_cropping
        if random is not None and self._views:
            chosen = [(e, at + len(self._domains[e]) * random.integers(self._views, size=len(at))) for e, at in chosen]
            random = None
        inputs, labels = zip(*(source[env].take(positions) for env, positions in chosen), strict=True)
        draws = None
        if random is not None:
            sizes = np.concatenate([self._original_sizes[env][positions] for env, positions in chosen])
            draws = stores.to_device(augment.draw(random, sizes), self.device)
        return Batch(torch.cat(inputs), torch.cat(labels), draws)

    def _ahead(self, make: Callable[[int], Batch], keys: Iterable[int]) -> Iterator[Batch]:
        batches = _prefetched(make, keys) if self._plain[0].prefetch else map(make, keys)
        return _paced_by_the_gpu(batches) if self.device.type == "cuda" else batches


def open_cache(dataset: ImageDataset, side: int) -> list[image_cache.CachedDomain]:
    return image_cache.open_domains(type(dataset).__name__, dataset.index.domains, side, dataset.hparams["pixel_range"])


def cached_images(dataset: ImageDataset, side: int) -> list[image_cache.CachedDomain]:
    """The dataset's cache entries, after naming every problem file."""
    cached = open_cache(dataset, side)
    truncated, unreadable = problem_files(dataset, cached)
    if truncated:
        warn(f"Read {counted(len(truncated), 'truncated file')} as far as possible: {examples(truncated)}.")
    if known := [file for file in unreadable if dataset.is_known_bad(file)]:
        warn(f"Left out, as Dassl does, since many copies have it broken: {examples(known)}.")
    if unreadable := [file for file in unreadable if file not in known]:
        message = f"{counted(len(unreadable), 'file')} cannot be decoded: {examples(unreadable)}."
        if not dataset.hparams["skip_bad_files"]:
            raise UserError(
                f"""{message} Replace them, or pass --hparams '{{"skip_bad_files": true}}'. inspect_data lists all."""
            )
        warn(f"{message} They are left out.")
    check_contrast(dataset, cached)
    return cached


def check_contrast(dataset: ImageDataset, cached: Sequence[image_cache.CachedDomain]) -> None:
    hparams = dataset.hparams
    if hparams["pixel_range"] and not any(c.contrast.deep for c in cached):
        warn('"pixel_range" has no effect: it is for grayscale files with more than 8 bits, and there is none.')
    for domain, c in zip(dataset.index.domains, cached, strict=True):
        c.contrast.check(f"the domain {domain.name}", hparams["pixel_range"], not hparams["allow_constant_images"])


def problem_files(dataset: ImageDataset, cached: Sequence[image_cache.CachedDomain]) -> tuple[list[str], list[str]]:
    """The truncated files, and the unreadable ones with their causes."""
    pairs = list(zip(dataset.index.domains, cached, strict=True))
    truncated = [str(domain.file(position)) for domain, c in pairs for position in c.truncated]
    return truncated, [f"{domain.file(at)} ({cause})" for domain, c in pairs for at, cause in c.unreadable.items()]


def _paced_by_the_gpu(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Holds the host back until the GPU has finished with the batch from a few steps ago, so that neither idles."""
    in_flight: deque[torch.cuda.Event] = deque()
    for batch in batches:
        yield batch
        in_flight.append(torch.cuda.Event())
        in_flight[-1].record()
        if len(in_flight) > _BATCHES_AHEAD_OF_THE_GPU:
            in_flight.popleft().synchronize()


def _prefetched(make: Callable[[int], _Item], keys: Iterable[int]) -> Iterator[_Item]:
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[_Item]] = deque()
        for key in keys:
            pending.append(pool.submit(make, key))
            if len(pending) > _PREFETCH_DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
