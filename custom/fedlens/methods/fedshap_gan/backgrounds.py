"""Building the image backgrounds, checking them for copies, auditing them, and keeping the closest."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn

from fedlens.arrays import Array, Arrays, seeded
from fedlens.background.gan import TrainedGan, train_gan
from fedlens.background.image_audit import ImageAudit, audit_images
from fedlens.background.image_copies import without_image_copies
from fedlens.background.image_moments import Moments, gather_moments
from fedlens.background.image_quality import measure_quality
from fedlens.federation.federation import Federation
from fedlens.learning.image_training import Classifier
from fedlens.methods.fedshap_gan.settings import Settings

_IN_WORDS = {"moments": "the moments", "gan": "the GAN"}
_SHOWN = 10


@dataclass(frozen=True)
class Chosen:
    pixels: Array
    audit: ImageAudit
    fidelity: dict[str, Any]
    gan: dict[str, Any]  # its history and its best round
    samples: dict[str, Array]  # for the report, by label


def choose_background(
    federation: Federation, settings: Settings, classifier: Classifier, weights: Arrays, network: nn.Module, rows: int
) -> Chosen:
    plan, wanted, rng = classifier.plan, settings.background, seeded("background", settings.seed)
    quality = measure_quality(federation, classifier, weights, network)
    sources: dict[str, Moments | TrainedGan] = {}
    by_round: dict[int, Array] = {}
    facts = {}
    if wanted.method != "gan":
        federation.progress.stage("Summing the moments")
        sources["moments"] = gather_moments(federation, plan)
    if wanted.method != "moments":
        federation.progress.stage("Training the GAN")
        sources["gan"] = gan = train_gan(federation, plan, settings.gan, quality, settings.seed)
        by_round, facts = gan.by_round, {"history": gan.training.history, "best_round": gan.training.best_round}
    federation.progress.stage("Checking for copies, and auditing")
    backgrounds, probes = {}, []
    samples: dict[str, Array] = {}
    for name, source in sources.items():
        rounds = by_round if name == "gan" else {}
        sets = [source.sample(wanted.size, rng), source.sample(2 * wanted.probes, rng), *rounds.values()]
        cleared = without_image_copies(federation, plan, np.concatenate(sets), _IN_WORDS[name])
        flags = np.split(cleared, np.cumsum([len(some) for some in sets]))
        backgrounds[name], own_probes, *early = (some[kept] for some, kept in zip(sets, flags, strict=False))
        probes.append(own_probes[: -(-wanted.probes // len(sources))])
        samples |= {f"GAN, round {number}": some for number, some in zip(rounds, early, strict=True)}
        samples[f"from {_IN_WORDS[name]}"] = backgrounds[name][:_SHOWN]
    audit = audit_images(federation, classifier, weights, network, np.concatenate(probes), wanted.audit_samples, rows)
    errors = {name: audit.error(pixels, rng) for name, pixels in backgrounds.items()}
    tried = {
        name: {"relative_error": errors[name], "frechet_distance": quality.distance(pixels[:2000])}
        for name, pixels in backgrounds.items()
    }
    for name, error in errors.items():
        found = "nothing above its own noise" if error is None else f"a relative error of {error:.3f}"
        federation.progress.say(f"For {_IN_WORDS[name]}, the audit finds {found}.")
    best = min(tried, key=lambda name: (errors[name] or 0, tried[name]["frechet_distance"]))
    fidelity = {
        "relative_error": errors[best],
        "method": best,
        "background_size": len(backgrounds[best]),
        "probes": len(audit.probes),
        "noise_floor": audit.noise_floor,
        "tried": tried,
    }
    return Chosen(backgrounds[best], audit, fidelity, facts, samples)
