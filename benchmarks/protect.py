"""How classifiers label protected images, and how well they learn from them."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from PIL import Image, ImageFilter, ImageOps
from rich.table import Table
from torch import Tensor

from ..cli.output import clear_progress, stdout_console
from ..core.images.discovery import list_images
from ..core.images.loading import read_image
from ..core.options import PaperOptions, ProtectOptions
from ..core.progress import ProgressCallback
from ..core.protection import quality
from ..core.protection.interface import FloatMap
from ..core.protection.paper_method import replace_and_soften
from ..core.protection.protector import Protected, Protector
from ..tests.support.images import compress_jpeg
from . import protect_speed
from .classifiers import Classifier, load_available_classifiers, predict_with_linear_probe

Images = Sequence[Image.Image]
Metrics = dict[str, float]

_TRAIN_IMAGES_PER_CLASS = 15
_TEST_IMAGES_PER_CLASS = 15
_EDITED_IMAGE_COUNT = 40
_LARGE_IMAGE_SIZES = (400, 1024, 2048)
_LARGE_IMAGE_COUNT = 30
_PAINTING_COUNT = 12


_EDITS: dict[str, Callable[[Image.Image], Image.Image]] = {
    "jpeg": compress_jpeg,
    "crop": lambda image: ImageOps.crop(image, (image.width // 20, image.height // 20)),
    "blur": lambda image: image.filter(ImageFilter.GaussianBlur(1)),
    "half": lambda image: image.reduce(2),
}


def run_benchmark(data_directory: Path, progress: ProgressCallback) -> Metrics:
    metrics = protect_speed.measure_protection_cost(data_directory, progress)
    protector, classifiers = Protector(), load_available_classifiers()
    held_out_classifiers = [
        classifier
        for classifier in classifiers
        if classifier.model_name_or_path not in protector.surrogate_model_names
    ]
    metrics |= _evaluate_on_photos(
        data_directory / "photos", protector, classifiers, held_out_classifiers, progress
    )

    photo_paths = list_images(data_directory / "photos-misc")[::4][:_LARGE_IMAGE_COUNT]
    large_images = [
        ImageOps.contain(
            read_image(path), (_LARGE_IMAGE_SIZES[index % len(_LARGE_IMAGE_SIZES)],) * 2
        )
        for index, path in enumerate(photo_paths)
    ]
    paintings = [
        path
        for path in list_images(data_directory / "paintings")
        if "16colour" not in path.parent.name
    ]
    paintings = paintings[:: max(len(paintings) // _PAINTING_COUNT, 1)][:_PAINTING_COUNT]
    for name, images in (("large", large_images), ("paintings", list(map(read_image, paintings)))):
        measurements = _measure_label_retention(images, protector, held_out_classifiers, progress)
        metrics |= {f"{name}_{metric_name}": value for metric_name, value in measurements.items()}
    return metrics


def _measure_label_retention(
    images: Images,
    protector: Protector,
    held_out_classifiers: list[Classifier],
    progress: ProgressCallback,
) -> Metrics:
    """Return the rates of unchanged labels after protection and each control, and the quality."""
    protected = _protect_images(protector, images, progress)
    protected_images = [result.picture for result in protected]
    variants: dict[str, Images] = {
        "kept": protected_images,
        "kept_jpeg": list(map(compress_jpeg, protected_images)),
    }
    variants |= {
        f"{arm}_kept": variant_images
        for arm, variant_images in _build_control_arms(images, protected).items()
    }
    labels = {
        classifier: classifier.classify_images(images).labels for classifier in held_out_classifiers
    }
    measurements = {
        name: fmean(
            _compute_accuracy(classifier.classify_images(variant_images).labels, labels[classifier])
            for classifier in held_out_classifiers
        )
        for name, variant_images in variants.items()
    }
    return (
        measurements
        | _measure_mean_quality(images, protected_images)
        | {"effect": fmean(result.measures.effect for result in protected)}
    )


def _evaluate_on_photos(
    photos_directory: Path,
    protector: Protector,
    classifiers: list[Classifier],
    held_out_classifiers: list[Classifier],
    progress: ProgressCallback,
) -> Metrics:
    """Return each arm's metrics, averaged over `held_out_classifiers`. "ours" has no prefix."""
    paths_by_class = [
        list_images(path) for path in sorted(photos_directory.iterdir()) if path.is_dir()
    ]
    clean_images = [
        read_image(class_paths[-1 - index])
        for index in range(_TRAIN_IMAGES_PER_CLASS)
        for class_paths in paths_by_class
    ]
    test_images = [
        read_image(class_paths[index])
        for index in range(_TEST_IMAGES_PER_CLASS)
        for class_paths in paths_by_class
    ]
    classes, test_classes = (
        torch.arange(len(split)) % len(paths_by_class) for split in (clean_images, test_images)
    )
    arms = _build_arms(clean_images, protector, progress)

    rows: dict[str, dict[str, Metrics]] = {arm: {} for arm in arms}
    for index, model in enumerate(classifiers):
        progress("Evaluating classifiers", index, len(classifiers))
        test_output, clean_output = (
            model.classify_images(test_images),
            model.classify_images(clean_images),
        )
        for arm, images in arms.items():
            arm_output = clean_output if images is clean_images else model.classify_images(images)
            row = rows[arm][model.name] = {
                "kept": _compute_accuracy(arm_output.labels, clean_output.labels)
            }
            for name, edit in _EDITS.items():
                labels = model.classify_images(list(map(edit, images[:_EDITED_IMAGE_COUNT]))).labels
                row[f"kept_{name}"] = _compute_accuracy(
                    labels, clean_output.labels[:_EDITED_IMAGE_COUNT]
                )
            row["probe"] = _compute_accuracy(
                predict_with_linear_probe(arm_output.features, classes, test_output.features),
                test_classes,
            )
            row["tuned"] = _compute_accuracy(
                model.fine_tune_and_predict(images, arm_output, classes, test_images, test_output),
                test_classes,
            )
    _print_table(rows, held_out_classifiers)

    metrics: Metrics = {}
    for arm, images in arms.items():
        arm_rows = [rows[arm][classifier.name] for classifier in held_out_classifiers]
        measurements = {name: fmean(row[name] for row in arm_rows) for name in arm_rows[0]}
        fine_tuned_rows = [
            rows[arm][classifier.name]
            for classifier in held_out_classifiers
            if classifier.is_fully_fine_tuned
        ]
        measurements["tuned_whole"] = fmean(row["tuned"] for row in fine_tuned_rows)
        if images is not clean_images:
            measurements |= _measure_mean_quality(clean_images, images)
        metrics |= {
            f"{arm}_{name}".removeprefix("ours_"): value for name, value in measurements.items()
        }
    ratios = {
        f"{protocol}_ratio": metrics[protocol] / metrics[f"clean_{protocol}"]
        for protocol in ("probe", "tuned", "tuned_whole")
    }
    return metrics | ratios


def _build_arms(
    clean_images: Images, protector: Protector, progress: ProgressCallback
) -> dict[str, Images]:
    protected = _protect_images(protector, clean_images, progress)
    paper_results = _protect_images(
        Protector(ProtectOptions(method="paper")), clean_images, progress
    )
    return {
        "clean": clean_images,
        "ours": [result.picture for result in protected],
        "paper": [result.picture for result in paper_results],
        **_build_control_arms(clean_images, protected),
    }


def _build_control_arms(clean_images: Images, protected: list[Protected]) -> dict[str, Images]:
    """Return the control arms: a random mask, and Gaussian noise at the protected image's PSNR."""
    rng = np.random.default_rng(0)
    return {
        "random_mask": [
            replace_and_soften(image, _sample_relevance_map(rng), PaperOptions(), (), rng)[0]
            for image in clean_images
        ],
        "noise": [
            _add_noise_at_psnr(image, result.measures.quality.psnr, rng)
            for image, result in zip(clean_images, protected, strict=True)
        ],
    }


def _protect_images(
    protector: Protector, images: Images, progress: ProgressCallback
) -> list[Protected]:
    protected = []
    for index, image in enumerate(images):
        progress("Protecting", index, len(images))
        protected.append(protector.protect_image(image))
    return protected


def _add_noise_at_psnr(image: Image.Image, psnr: float, rng: np.random.Generator) -> Image.Image:
    pixels, target_rmse = np.asarray(image), 255 / 10 ** (psnr / 20)
    noise = rng.normal(0, target_rmse, pixels.shape)
    # Compensate for the noise that clipping removes.
    noise *= target_rmse / np.sqrt(np.mean(((pixels + noise).clip(0, 255) - pixels) ** 2))
    return Image.fromarray((pixels + noise).round().clip(0, 255).astype(np.uint8))


def _sample_relevance_map(rng: np.random.Generator) -> FloatMap:
    """Return a (224, 224) map with blobs of LRP's size. Per-pixel noise is too weak a baseline."""
    coarse = Image.fromarray(rng.random((32, 32), dtype=np.float32))
    return np.asarray(coarse.resize((224, 224), Image.Resampling.BICUBIC))


def _measure_mean_quality(originals: Images, modified: Images) -> Metrics:
    measurements = [
        quality.measure_quality(*map(np.asarray, pair))
        for pair in zip(originals, modified, strict=True)
    ]
    return {
        "psnr": fmean(measurement.psnr for measurement in measurements),
        "ssim": fmean(measurement.ssim for measurement in measurements),
    }


def _compute_accuracy(labels: Tensor, expected: Tensor) -> float:
    """Return the fraction of equal elements in two label tensors of shape (N,)."""
    return float((labels == expected).float().mean())


def _print_table(
    rows: dict[str, dict[str, Metrics]], held_out_classifiers: list[Classifier]
) -> None:
    columns = [name.removeprefix("kept_") for name in rows["ours"][held_out_classifiers[0].name]]
    caption = "* a surrogate model, excluded from the means"
    table = Table("images", "model", *columns, caption=caption, padding=0)
    for arm, metrics_by_model in rows.items():
        for name, row in metrics_by_model.items():
            display_name = (
                name
                if any(classifier.name == name for classifier in held_out_classifiers)
                else f"{name}*"
            )
            table.add_row(arm, display_name, *(f"{value:.2f}" for value in row.values()))
        table.add_section()
    clear_progress()
    stdout_console.print(table)
