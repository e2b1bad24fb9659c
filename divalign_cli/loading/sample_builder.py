"""Build a training sample from one image of a dataset."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum

import numpy as np

from divalign_cli.datasets import Dataset, read_image
from divalign_cli.loading.crops import CropTransform
from divalign_cli.loading.geometry import (
    GeometricTransform,
    Orientation,
    compute_input_hw,
    resize_image,
)
from divalign_cli.loading.layouts import Layout
from divalign_cli.loading.memory_cache import MemoryCache
from divalign_cli.loading.photometric import compute_histograms, match_histograms
from divalign_cli.loading.samples import TrainingSample
from divalign_cli.loading.views import AugmentedViews, make_augmented_views
from divalign_cli.settings import ResolvedSettings
from divalign_cli.structures import Image
from divalign_cli.structures.image_batch import compute_context_hw

# Few distinct values, so that context images of equal size can be batched on a GPU.
_CONTEXT_ZOOMS = (0.8, 1.0, 1.0, 1.15)

HistogramSampler = Callable[[np.random.Generator], np.ndarray]
"""Samples the (3, 256) target histograms for `match_histograms`."""


class RandomStream(IntEnum):
    """Identifiers of the independent random streams derived from one seed."""

    SOURCE_ORDER, SOURCE_VIEWS, TARGET_ORDER, TARGET_VIEWS, MODEL, CACHED_VIEWS = range(6)


@dataclass(frozen=True)
class SampleSpec:
    """The parameters of a sample, which are chosen before its image is read."""

    builder: SampleBuilder
    image_index: int
    view_index: int | None  # index of the cached view; None if views are not cached
    layout: Layout
    geometry: GeometricTransform
    histogram_sampler: HistogramSampler | None  # set if matched to a target image's colors
    rng: np.random.Generator  # for augmentation that differs on every sample
    cached_view_rng: np.random.Generator  # for augmentation that `view_index` determines


class SampleBuilder:
    """Builds samples from one dataset: full images, or crops with their context images.

    `views.bank` limits each image to a fixed set of cached views, so that a frozen backbone's
    features can be reused. With crops, only the context image is cached: the position, zoom and
    photometric augmentation of the crop are sampled anew each time.
    """

    def __init__(
        self,
        dataset: Dataset,
        settings: ResolvedSettings,
        memory_cache: MemoryCache,
        corruption_flags: list[bool] | None,
        *,
        is_target: bool = False,
        source_indices: np.ndarray | None = None,
    ) -> None:
        """`corruption_flags` is passed to `make_augmented_views`.

        `source_indices` is (I,), the labelled source of each image. A mosaic stays within one.
        """
        self._source_indices = (
            np.zeros(len(dataset), int) if source_indices is None else source_indices
        )
        self._image_indices_by_source = {
            source_index: np.flatnonzero(self._source_indices == source_index)
            for source_index in np.unique(self._source_indices).tolist()
        }
        self.settings = settings
        self.memory_cache = memory_cache
        self.corruption_flags = corruption_flags
        self.is_target = is_target
        self.cached_view_count = settings.views.target_bank if is_target else settings.views.bank
        # The number of each image's cached views that `create_spec` samples from.
        self.view_counts_by_image = np.full(len(dataset), self.cached_view_count)
        self._last_loaded: tuple[int, Image] | None = None
        self.set_annotations(dataset)

    def set_annotations(self, dataset: Dataset, confidences: np.ndarray | None = None) -> None:
        """Replace the annotations with those of `dataset`, which must have the same images."""
        self.dataset, self.confidences = dataset, confidences
        trainable_mask = ~dataset.ignored
        class_counts = dataset.count_objects_by_class().clip(1)
        self._box_weights = (
            trainable_mask * class_counts[dataset.labels] ** -self.settings.train.balance
        )
        self._box_weights *= 1 if confidences is None else confidences

    def create_spec(
        self,
        image_index: int,
        rng: np.random.Generator,
        histogram_sampler: HistogramSampler | None = None,
    ) -> SampleSpec:
        """Sample the parameters of one training sample.

        Geometry is sampled before the views, so every method gets the same crops for a given seed.
        """
        input_settings, matched_fraction = self.settings.input, self.settings.views.target_colours
        histogram_sampler = (
            histogram_sampler
            if histogram_sampler
            and matched_fraction
            and rng.spawn(1)[0].random() < matched_fraction
            else None
        )
        view_index, cached_view_rng, horizontal_flip = None, rng, None
        if self.cached_view_count:
            view_index = int(rng.integers(self.view_counts_by_image[image_index]))
            if histogram_sampler:  # histogram-matched views are indexed after the regular ones
                view_index = self.cached_view_count + int(
                    rng.integers(max(round(matched_fraction * self.cached_view_count), 1))
                )
            # Independent of the run's seed, so runs on the same data share their cached features.
            cached_view_rng = np.random.default_rng(
                [RandomStream.CACHED_VIEWS, image_index, view_index]
            )
            horizontal_flip = bool((image_index + view_index) % 2)
        layout = self._sample_layout(image_index, cached_view_rng)
        if input_settings.crop:
            orientation = Orientation.sample_random(
                input_settings, cached_view_rng, horizontal_flip
            )
            box_weights = self._box_weights[layout.box_indices] * layout.visible_fractions
            stored_hw = self._compute_stored_hw(image_index)
            geometry: GeometricTransform = CropTransform.sample_around_object(
                layout, box_weights, stored_hw, input_settings, orientation, rng
            )
        else:
            geometry = GeometricTransform.sample_random(
                layout.size_hw, input_settings, cached_view_rng, horizontal_flip
            )
        return SampleSpec(
            self, image_index, view_index, layout, geometry, histogram_sampler, rng, cached_view_rng
        )

    def build_sample(self, spec: SampleSpec) -> TrainingSample:
        geometry, with_masks = spec.geometry, self.settings.model.has_masks and not self.is_target
        if isinstance(geometry, CropTransform):
            crop = self._render_crop(spec, geometry)
            views = self._augment_image(crop, spec, spec.rng, augment=True)
        else:
            views = self._get_or_make_views(spec, self._make_full_image_views)
        sample = TrainingSample.from_views(
            views, self.dataset, spec.layout, geometry, self.confidences, with_masks
        )
        if (class_masks := self.dataset.labelled_class_masks) is not None:
            # This also holds for a mosaic, whose images are from one source.
            sample = replace(sample, labelled_class_mask=class_masks[spec.image_index])
        if isinstance(geometry, CropTransform) and self.settings.model.context_stride:
            context_images = self._get_or_make_views(spec, self._make_context_views).images
            sample = replace(
                sample, context_images=context_images, window_xyxy=geometry.compute_context_window()
            )
        return sample

    def get_histograms(self, image_index: int) -> np.ndarray:
        return self.memory_cache.get_or_compute(
            (self, image_index, "histograms"),
            lambda: compute_histograms(self._load_image(image_index)),
        )

    def _sample_layout(self, image_index: int, rng: np.random.Generator) -> Layout:
        """Mosaics and rotations apply only to crops of labelled images without masks."""
        input_settings = self.settings.input
        is_eligible = input_settings.crop and not (self.is_target or self.settings.model.has_masks)
        if is_eligible and (input_settings.mosaic or input_settings.rotation):
            # Jumping leaves `rng` unchanged, so the other images keep their cached features.
            layout_rng = np.random.Generator(rng.bit_generator.jumped())  # type: ignore[attr-defined]
            draw = layout_rng.random()
            if draw < input_settings.mosaic:
                candidate_indices = self._image_indices_by_source[self._source_indices[image_index]]
                if input_settings.crops_per_image > 1:  # decoding more images would be too slow
                    candidate_indices = np.array([image_index])
                return Layout.sample_mosaic(
                    self.dataset, image_index, candidate_indices, layout_rng
                )
            if draw < input_settings.mosaic + input_settings.rotation:
                return Layout.sample_rotation(self.dataset, image_index, layout_rng)
        return Layout.from_image(self.dataset, image_index)

    def _render_crop(self, spec: SampleSpec, geometry: CropTransform) -> Image:
        if not spec.layout.placements:
            return geometry.transform_image(self._load_image(spec.image_index))
        crop = spec.layout.render_window(
            geometry.compute_original_window(), geometry.window_hw, self.dataset, self._load_image
        )
        return geometry.orientation.transform_image(crop)

    def _render_canvas(self, spec: SampleSpec, output_hw: tuple[int, int]) -> Image:
        if not spec.layout.placements:
            return resize_image(self._load_image(spec.image_index), output_hw)
        canvas_xyxy = np.array([0, 0, *spec.layout.size_hw[::-1]])
        return spec.layout.render_window(canvas_xyxy, output_hw, self.dataset, self._load_image)

    def _get_or_make_views(
        self, spec: SampleSpec, make_views: Callable[[SampleSpec], AugmentedViews]
    ) -> AugmentedViews:
        if spec.view_index is None:
            return make_views(spec)
        return self.memory_cache.get_or_compute(
            (self, spec.image_index, spec.view_index), lambda: make_views(spec)
        )

    def _make_full_image_views(self, spec: SampleSpec) -> AugmentedViews:
        """Corrupt the image before the geometric transform, as DivAlign's authors do."""
        views = self._augment_image(
            self._load_image(spec.image_index), spec, spec.cached_view_rng, not self.is_target
        )
        transformed_images = [
            np.array(spec.geometry.transform_image(image)) for image in views.images
        ]
        return replace(views, images=transformed_images)

    def _make_context_views(self, spec: SampleSpec) -> AugmentedViews:
        zoom = _CONTEXT_ZOOMS[spec.cached_view_rng.integers(len(_CONTEXT_ZOOMS))]
        height, width = compute_input_hw(*spec.geometry.original_hw, self.settings.input)
        stride = round(self.settings.model.context_stride / (1 if self.is_target else zoom))
        context_image = self._render_canvas(spec, compute_context_hw(height, width, stride))
        context_image = spec.geometry.orientation.transform_image(context_image)
        return self._augment_image(
            context_image, spec, spec.cached_view_rng, augment=not self.is_target
        )

    def _augment_image(
        self, image: Image, spec: SampleSpec, rng: np.random.Generator, augment: bool
    ) -> AugmentedViews:
        if spec.histogram_sampler:
            image = match_histograms(
                image, self.get_histograms(spec.image_index), spec.histogram_sampler(rng)
            )
        augment = augment and not spec.histogram_sampler
        return make_augmented_views(
            image, self.corruption_flags, self.settings.views, rng, augment=augment
        )

    def _compute_stored_hw(self, image_index: int) -> tuple[int, int]:
        """Return the in-memory image size: at most `views.max_scale` times the network input size.

        Corruption sizes are in pixels, so on a much larger image they are slow to compute and are
        then removed by resizing.
        """
        height, width = self.dataset.sizes_hw[image_index].tolist()
        if scale := self.settings.views.max_scale:
            max_height, max_width = (
                round(side * scale) for side in compute_input_hw(height, width, self.settings.input)
            )
            return (max_height, max_width) if max_height < height else (height, width)
        return height, width

    def _load_image(self, image_index: int) -> Image:
        def read_and_resize() -> Image:
            image = read_image(
                self.dataset.get_image_path(image_index), self.settings.input.value_range
            )
            return resize_image(image, self._compute_stored_hw(image_index))

        # Consecutive crops may come from the same image.
        if not self._last_loaded or self._last_loaded[0] != image_index:
            should_cache = self.settings.input.crop or not self.cached_view_count
            self._last_loaded = (
                image_index,
                self.memory_cache.get_or_compute((self, image_index), read_and_resize)
                if should_cache
                else read_and_resize(),
            )
        return self._last_loaded[1]
