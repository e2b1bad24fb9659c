"""Load the micro-batches of each training step."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from divalign_cli.datasets import Dataset
from divalign_cli.loading.batch import Batch
from divalign_cli.loading.batch_sampler import (
    AspectRatioBatchSampler,
    SourceMixture,
    compute_class_repeat_factors,
)
from divalign_cli.loading.memory_cache import MemoryCache
from divalign_cli.loading.sample_builder import RandomStream, SampleBuilder, SampleSpec
from divalign_cli.loading.samples import TrainingSample, collate_samples
from divalign_cli.settings import ResolvedSettings
from divalign_cli.structures.image_batch import ceil_divide

_REPLAY_VIEWS_PER_STEP = 0.5  # budget of cached views of the parent run's training images


class TrainingBatches:
    """The batches of a training run. `batches[step]` depends only on the seed and the step."""

    def __init__(
        self,
        dataset: Dataset,
        settings: ResolvedSettings,
        view_count: int,
        target_datasets: Sequence[Dataset] = (),
        corrupt_targets: bool = False,
        first_target_step: int = 0,
        shard: slice = slice(None),
        mixture: SourceMixture | None = None,
    ) -> None:
        """`shard` selects this rank's samples from each step's global batch."""
        self.settings, self.first_target_step, self.shard = settings, first_target_step, shard
        seed, train_settings = settings.seed, settings.train
        self.micro_batch_size = train_settings.micro_batch  # reduced when out of memory
        memory_cache = MemoryCache(
            train_settings.image_cache_gb * 1e9 / max(train_settings.workers, 1)
        )
        corruption_flags = [False, settings.views.kind == "corruption"] if view_count == 2 else None
        self.source_builder = SampleBuilder(
            dataset,
            settings,
            memory_cache,
            corruption_flags,
            source_indices=mixture.source_indices if mixture else None,
        )
        self.target_builders = [
            SampleBuilder(
                target_dataset,
                settings,
                memory_cache,
                [True] if corrupt_targets else None,
                is_target=True,
            )
            for target_dataset in target_datasets
        ]
        images_per_step = ceil_divide(train_settings.batch_size, settings.input.crops_per_image)
        repeat_factors = compute_class_repeat_factors(dataset, train_settings.balance)
        if mixture:
            repeat_factors = self._apply_source_mixture(repeat_factors, mixture)
        self.source_batch_sampler = AspectRatioBatchSampler(
            dataset.sizes_hw, repeat_factors, images_per_step, (seed, RandomStream.SOURCE_ORDER)
        )
        if target_datasets:
            sizes_hw = np.concatenate(
                [target_dataset.sizes_hw for target_dataset in target_datasets]
            )
            self.target_offsets = np.cumsum([0, *map(len, target_datasets)])
            self.target_batch_sampler = AspectRatioBatchSampler(
                sizes_hw, np.ones(len(sizes_hw)), images_per_step, (seed, RandomStream.TARGET_ORDER)
            )

    def __getitem__(self, step: int) -> list[Batch]:
        """Return this rank's samples of `step`, in micro-batches of at most `micro_batch_size`."""
        source_specs, target_specs = (
            self._create_source_specs(step),
            self._create_target_specs(step),
        )
        sample_indices, batch_size = range(len(source_specs))[self.shard], self.micro_batch_size
        return [
            replace(
                self._load_batch(source_specs, micro_batch_indices, self.settings.model.has_masks),
                unlabelled=self._load_batch(target_specs, micro_batch_indices, False)
                if target_specs
                else None,
            )
            for micro_batch_indices in (
                sample_indices[start : start + batch_size]
                for start in range(0, len(sample_indices), batch_size)
            )
        ]

    def build_samples(self, step: int) -> list[TrainingSample]:
        return list(map(self.source_builder.build_sample, self._create_source_specs(step)))

    def create_rng(
        self, stream: RandomStream, step: int, sample_index: int = 0
    ) -> np.random.Generator:
        """Create a generator for one sample. A stored one would be duplicated in every worker."""
        return np.random.default_rng([self.settings.seed, stream, step, sample_index])

    def _apply_source_mixture(
        self, repeat_factors: np.ndarray, mixture: SourceMixture
    ) -> np.ndarray:
        """Reweight `repeat_factors` by source, and limit the cached views of replayed images.

        Computing a cached view's features costs about one step, so a short fine-tuning run replays
        only a subset of them.
        """
        cached_view_count = self.source_builder.cached_view_count
        train_settings = self.settings.train
        if not (cached_view_count and mixture.has_replay):
            return mixture.compute_repeat_factors(repeat_factors, train_settings, None)
        max_replay_views = max(round(_REPLAY_VIEWS_PER_STEP * train_settings.steps), 1)
        self.source_builder.view_counts_by_image[mixture.replay_mask] = np.clip(
            max_replay_views // mixture.replay_mask.sum(), 1, cached_view_count
        )
        return mixture.compute_repeat_factors(repeat_factors, train_settings, max_replay_views)

    def _get_image_indices(self, batch_sampler: AspectRatioBatchSampler, step: int) -> list[int]:
        """Return the image index of each sample in the global batch of `step`."""
        indices = batch_sampler.get_batch_indices(step).repeat(self.settings.input.crops_per_image)
        return indices[: self.settings.train.batch_size].tolist()

    def _create_source_specs(self, step: int) -> list[SampleSpec]:
        histogram_sampler = self._sample_target_histograms if self.target_builders else None
        return [
            self.source_builder.create_spec(
                image_index,
                self.create_rng(RandomStream.SOURCE_VIEWS, step, sample_index),
                histogram_sampler,
            )
            for sample_index, image_index in enumerate(
                self._get_image_indices(self.source_batch_sampler, step)
            )
        ]

    def _create_target_specs(self, step: int) -> list[SampleSpec]:
        if not self.target_builders or step < self.first_target_step:
            return []
        builder_image_pairs = map(
            self._locate_target_image, self._get_image_indices(self.target_batch_sampler, step)
        )
        return [
            builder.create_spec(
                image_index, self.create_rng(RandomStream.TARGET_VIEWS, step, sample_index)
            )
            for sample_index, (builder, image_index) in enumerate(builder_image_pairs)
        ]

    def _locate_target_image(self, global_index: int) -> tuple[SampleBuilder, int]:
        """Map an index into the concatenated target datasets to a builder and its local index."""
        dataset_index = int(np.searchsorted(self.target_offsets, global_index, side="right")) - 1
        image_index = int(global_index - self.target_offsets[dataset_index])
        return self.target_builders[dataset_index], image_index

    def _sample_target_histograms(self, rng: np.random.Generator) -> np.ndarray:
        builder, image_index = self._locate_target_image(rng.integers(self.target_offsets[-1]))
        return builder.get_histograms(image_index)

    def _load_batch(
        self, specs: list[SampleSpec], sample_indices: range, with_masks: bool
    ) -> Batch:
        """Build and collate the samples at `sample_indices`.

        Images are padded to the largest size in the global batch, so that their features do not
        depend on how it is split into shards and micro-batches.
        """
        samples = [specs[index].builder.build_sample(specs[index]) for index in sample_indices]
        max_size_hw = np.max([spec.geometry.output_hw for spec in specs], axis=0).tolist()
        return collate_samples(samples, max_size_hw, with_masks)
