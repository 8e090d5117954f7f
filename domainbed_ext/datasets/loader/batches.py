"""A run's data: its splits, its training batches and its evaluation batches.

A training batch depends on the seed and the step alone. So it is the same whether the images are on the device or
streamed, and whether or not the run has been resumed.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from domainbed_ext.datasets import ImageDataset, MultipleDomainDataset, balance
from domainbed_ext.datasets.images.digests import file_digests
from domainbed_ext.datasets.images.transform import Augmentation
from domainbed_ext.datasets.index import Split
from domainbed_ext.datasets.loader import augment, source_sampling, stores
from domainbed_ext.datasets.loader.cached_dataset import cached_images, open_cache
from domainbed_ext.datasets.loader.feature_store import DomainViews, FrozenBlocks
from domainbed_ext.hparam import Hparams
from domainbed_ext.utils.row_file import Rows

# By this step every stage of CMCL has run and been captured, so the memory that training needs is known.
STEPS_TO_PEAK = 64
_PREFETCH_DEPTH = 2
# Each batch that waits in a GPU's queue holds pinned memory on the host.
_BATCHES_AHEAD_OF_THE_GPU = 4
# Each use has a random stream of its own, so that one never shifts another.
_TRAINING, _UNLABELED, _EVALUATION = range(3)

# Some images of one domain: its number, and their positions in it.
_Selection = tuple[int, np.ndarray]


class Batch(NamedTuple):
    """Inputs as they are stored. `RunData.prepare` turns them and their draws into the network's input."""

    inputs: Tensor
    labels: Tensor
    draws: Tensor | None = None
    # The same for a second view of the images, if one was asked for.
    second_inputs: Tensor | None = None
    second_draws: Tensor | None = None


class RunData:
    """Makes the batches of one run.

    Args:
        dataset: The run's dataset.
        splits: Each domain's split.
        hparams: The run's hyperparameters.
        device: Where the batches are put.
        opened: If false, nothing touches the device until `open` is called.
        accepted: Whether the run has already trained on these images, so that how they are read is not questioned.

    Attributes:
        splits: Each domain's split, without the unreadable images.
        counts: The number of readable images in each domain.
        prepare: Turns a batch's inputs and draws into the network's input.
        augments: Whether training batches are augmented here. A torch dataset does its own augmenting.
        has_second_view: Whether they hold a second view. Its draws come last, so the first view is the same without.
    """

    def __init__(
        self,
        dataset: MultipleDomainDataset,
        splits: Sequence[Split],
        hparams: Hparams,
        device: torch.device,
        opened: bool = True,
        accepted: bool = False,
    ) -> None:
        self.hparams, self.device, self.splits = hparams, device, list(splits)
        self.counts = [len(domain) for domain in dataset.datasets]
        self.prepare: Callable[[Tensor, Tensor | None], Tensor] = lambda inputs, draws: inputs
        self.augments = False
        self.has_second_view = False
        self._dataset = dataset
        # Each domain's plain inputs, followed by each domain's inputs for augmented batches if those are others.
        self._stores: Sequence[stores.Store] = []
        # The same on the disk. It is empty for a dataset that is not one of image files.
        self._streams: list[stores.StreamedStore] = []
        # How many fixed views of each image stand in for the augmentation.
        self._view_count = 0
        self._placement = "stream"
        self._peak_without_data = 0
        if isinstance(dataset, ImageDataset):
            self._open_images(dataset, accepted)
        if opened:
            self.open()

    def open(self) -> None:
        """Makes the first use of the device."""
        if isinstance(self.prepare, augment.Preprocessor):
            self.prepare.to(self.device)
        elif not self._streams:
            domains = *self._dataset.plain_datasets, *self._dataset.datasets
            self._stores = [stores.torch_store(domain, self.device) for domain in domains]

    def _open_images(self, dataset: ImageDataset, accepted: bool) -> None:
        hparams, side = self.hparams, self.hparams["image_size"]
        self._domains = dataset.index.domains
        self._pixels = cached_images(dataset, side, accepted)
        for env, images in enumerate(self._pixels):
            # They are left out after splitting, so that all other images keep their split.
            self.splits[env] = self.splits[env].without(list(images.unreadable))
            self.counts[env] -= len(images.unreadable)
        self.augments, self._augmentation = hparams["data_augmentation"], Augmentation.of(hparams)
        if self.augments and hparams["cache_size"] not in (None, side):
            self._pixels += open_cache(dataset, hparams["cache_size"])
        self._stream(self._pixels)
        self.prepare = augment.Preprocessor(side, hparams["pixel_mean"], hparams["pixel_std"])

    def _stream(self, inputs: Sequence[Rows]) -> None:
        self._stores = self._streams = []
        for number, rows in enumerate(inputs):
            labels = self._domains[number % len(self._domains)].labels
            # The labels repeat for each view.
            self._streams.append(stores.StreamedStore(rows, np.resize(labels, len(rows)), self.device))

    def needed_views(self, sources: Sequence[int]) -> list[DomainViews]:
        """Lists the images whose features the run reads, in the order that `read_features` takes."""
        domain_count = len(self._domains)
        plain = [DomainViews(self._pixels[env], file_digests(self._domains[env]), [0]) for env in range(domain_count)]
        if not self.augments:
            return plain
        # A target is never augmented.
        augmented = list(plain)
        views = range(1, self.hparams["cached_views"] + 1)
        for env in sources:
            augmented[env] = DomainViews(
                self._pixels[env - domain_count], plain[env].digests, views, self._augmentation
            )
        return plain + augmented

    def read_features(self, blocks: FrozenBlocks, features: Sequence[Rows]) -> None:
        """Makes the batches hold the output of the backbone's frozen blocks in place of images."""
        self._view_count = self.hparams["cached_views"] if self.augments else 0
        self.prepare = blocks.unpacker()
        self._stream(features)

    def release_others(self) -> None:
        """Frees what an earlier run left on the device, unless this run reads it too."""
        stores.release_resident(keep=self._streams)

    def place(self, placement: str) -> None:
        """Sets where the inputs are kept: "stream", "device" or "auto". Until this is called they are streamed.

        Under "auto" they move to a GPU only once training has shown how much of its memory is free.
        """
        self._placement = placement
        if placement == "stream":
            stores.release_resident()
        elif placement == "device" or self.device.type != "cuda":
            self._move_to_device_if_wanted()

    @property
    def uses_device_memory(self) -> bool:
        """Whether streaming the inputs would free memory on the device."""
        return self._placement == "device" or stores.resident_bytes() > 0

    def peak_memory_without_data(self) -> int:
        """Returns the most bytes that the run has had on its GPU, beside the data that is kept there."""
        beside_data = torch.cuda.max_memory_allocated(self.device) - stores.resident_bytes()
        self._peak_without_data = max(self._peak_without_data, beside_data)
        return self._peak_without_data

    def _move_to_device_if_wanted(self) -> None:
        if self.device.type == "cuda":
            self.peak_memory_without_data()  # the peak so far holds none of what is about to be moved
        if self._placement == "stream" or self._stores is not self._streams:
            return
        if self._placement == "device" or stores.fits_on_device(self._streams, self.device):
            self._stores = [stream.made_resident() for stream in self._streams]

    def training_batches(self, sources: Sequence[int], seed: int, steps: range) -> Iterator[Batch]:
        """Yields each step's batch: `batch_size` images of each of its source domains, drawn with replacement."""
        size = self.hparams["batch_size"]
        count = source_sampling.per_step(len(sources), self.hparams.get("domains_per_batch", 0))
        targets = [env for env in range(len(self.splits)) if env not in sources]
        is_balanced = balance.is_balanced(self._dataset, targets, self.hparams)
        samplers = [self._sampler(env, is_balanced) for env in sources]

        def make_batch(step: int) -> Batch:
            random = np.random.default_rng([seed, _TRAINING, step])
            places = range(count) if count == len(sources) else source_sampling.sample(random, len(sources), count)
            selections = [(sources[place], samplers[place](random, size)) for place in places]
            if not self.augments:
                return self._gather(selections, to_augment=True)
            return self._augmented_batch(selections, random, self.has_second_view)

        yield from self._made_ahead(make_batch, steps[:STEPS_TO_PEAK])
        if len(steps) > STEPS_TO_PEAK:
            self._move_to_device_if_wanted()
            yield from self._made_ahead(make_batch, steps[STEPS_TO_PEAK:])

    def unlabeled_batch(self, targets: Sequence[int], seed: int, step: int) -> list[Tensor]:
        """Returns prepared images of each target, for domain adaptation.

        They are drawn uniformly, since balancing the classes would read the target's labels.
        """
        random = np.random.default_rng([seed, _UNLABELED, step])
        batches = []
        for env in targets:
            pool = self.splits[env].unlabeled
            if len(pool):
                inputs, _ = self._stores[env].take(random.choice(pool, self.hparams["batch_size"]))
                batches.append(self.prepare(inputs, None))
        return batches

    def evaluation_batches(
        self, env: int, positions: np.ndarray, size: int, augment_seed: Sequence[int] | None = None
    ) -> Iterator[tuple[Tensor, Tensor]]:
        """Yields prepared inputs and their labels. With `augment_seed` they are augmented as in training."""

        def make_batch(start: int) -> Batch:
            selections = [(env, positions[start : start + size])]
            if not self.augments or augment_seed is None:
                return self._gather(selections)
            return self._augmented_batch(selections, np.random.default_rng([_EVALUATION, *augment_seed, env, start]))

        for batch in self._made_ahead(make_batch, range(0, len(positions), size)):
            yield self.prepare(batch.inputs, batch.draws), batch.labels

    def _sampler(self, env: int, is_balanced: bool) -> Callable[[np.random.Generator, int], np.ndarray]:
        """Returns a function that draws so many positions from a domain's training split."""
        pool = self.splits[env].inner
        if not is_balanced:
            return lambda random, size: pool[random.integers(len(pool), size=size)]
        labels = self._stores[env].labels()[pool]
        cumulative = np.cumsum(1 / np.bincount(labels)[labels])
        return lambda random, size: pool[cumulative.searchsorted(random.random(size) * cumulative[-1])]

    def _gather(self, selections: Sequence[_Selection], to_augment: bool = False) -> Batch:
        domain_stores = self._stores[-len(self.splits) :] if to_augment else self._stores
        inputs, labels = zip(*(domain_stores[env].take(positions) for env, positions in selections), strict=True)
        return Batch(torch.cat(inputs), torch.cat(labels))

    def _augmented_batch(
        self, selections: Sequence[_Selection], random: np.random.Generator, twice: bool = False
    ) -> Batch:
        """Returns one cached view of each image, or else the images with fresh draws of the augmentation."""
        if self._view_count:
            views = [random.integers(self._view_count, size=len(positions)) for _, positions in selections]
            batch = self._gather_views(selections, views)
            if not twice:
                return batch
            other_views = [
                (view + random.integers(1, self._view_count, len(view))) % self._view_count for view in views
            ]
            return batch._replace(second_inputs=self._gather_views(selections, other_views).inputs)

        sizes = np.concatenate([self._pixels[env].original_sizes[positions] for env, positions in selections])

        def draw() -> Tensor:
            return stores.to_device(augment.draw(random, sizes, self._augmentation), self.device)

        batch = self._gather(selections, to_augment=True)._replace(draws=draw())
        return batch._replace(second_inputs=batch.inputs, second_draws=draw()) if twice else batch

    def _gather_views(self, selections: Sequence[_Selection], views: Sequence[np.ndarray]) -> Batch:
        """Returns the cached features of the selected images, given the number of each one's view."""
        rows = []
        for (env, positions), view_numbers in zip(selections, views, strict=True):
            rows.append((env, positions + len(self._domains[env]) * view_numbers))
        return self._gather(rows, to_augment=True)

    def _made_ahead(self, make_batch: Callable[[int], Batch], keys: Iterable[int]) -> Iterator[Batch]:
        batches = _prefetched(make_batch, keys) if self._stores[0].prefetch else map(make_batch, keys)
        return _paced_by_the_gpu(batches) if self.device.type == "cuda" else batches


def _paced_by_the_gpu(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Holds the host back until the GPU has finished with the batch from a few steps ago, so that neither idles."""
    in_flight: deque[torch.cuda.Event] = deque()
    for batch in batches:
        yield batch
        in_flight.append(torch.cuda.Event())
        in_flight[-1].record()
        if len(in_flight) > _BATCHES_AHEAD_OF_THE_GPU:
            in_flight.popleft().synchronize()


def _prefetched(make_batch: Callable[[int], Batch], keys: Iterable[int]) -> Iterator[Batch]:
    """Yields the batch of each key, while a thread makes the next ones."""
    with ThreadPoolExecutor(1) as pool:
        pending: deque[Future[Batch]] = deque()
        for key in keys:
            pending.append(pool.submit(make_batch, key))
            if len(pending) > _PREFETCH_DEPTH:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
