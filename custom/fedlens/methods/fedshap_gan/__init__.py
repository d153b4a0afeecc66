"""FedSHAP-GAN: FedAvg trains an image classifier, and synthetic images are its shared background."""

from functools import partial
from typing import Any

from fedlens.arrays import Array, Arrays
from fedlens.background.audit import distance
from fedlens.background.gan import class_totals, gan_update
from fedlens.background.image_audit import image_audit_sums, own_maps
from fedlens.background.image_copies import image_copies
from fedlens.background.image_moments import class_moments
from fedlens.background.image_quality import feature_moments
from fedlens.data.images import read_images
from fedlens.data.site_images import agree_on_images, count_images, image_classes, image_counts, image_sizes, scaled
from fedlens.errors import FedlensError
from fedlens.federation.federation import Federation
from fedlens.federation.site import Site
from fedlens.federation.steps import Step, step
from fedlens.learning import image_training
from fedlens.learning.fedavg import RowMean
from fedlens.learning.figures import described
from fedlens.learning.image_networks import ClassifierKind
from fedlens.learning.image_training import Classifier, image_figures, image_scores, own_image_figures, train_classifier
from fedlens.learning.networks import has_batch_norm, load_weights, weights_of
from fedlens.methods.base import Demo, Files, Inputs, Method, Outcome, Parts
from fedlens.methods.delivery import store_copy
from fedlens.methods.fedshap_gan.backgrounds import choose_background
from fedlens.methods.fedshap_gan.files import check_images, split_images, write_demo_images
from fedlens.methods.fedshap_gan.result import ImageCard, ImageResult, image_files, scored
from fedlens.methods.fedshap_gan.settings import DEFAULTS, PAPER, Settings
from fedlens.methods.starting import starting_point
from fedlens.report.page import Page


@step("nothing: the site stores its copy of the result")
def keep_image_result(
    site: Site, *, classifier: Classifier, weights: Arrays, probes: Array, fraction: float, pooled: Array, files: Files
) -> None:
    error = distance(own_maps(site, classifier, weights, probes, fraction), pooled)
    store_copy(site, files, {"metrics": own_image_figures(site, classifier, weights), "own_background_error": error})


def run(federation: Federation, settings: Settings, parts: Parts, inputs: Inputs) -> Outcome:
    progress = federation.progress
    progress.stage(f"Agreeing on images with {len(federation.sites)} sites")
    if inputs.public:
        raise FedlensError("--public is for jobs on tables, and for the recommender's catalogue.")
    earlier, given = starting_point(inputs.start, ImageCard, settings.training.rounds)
    test = read_images(inputs.test) if inputs.test else None
    classifier = _classifier(federation, settings, earlier, parts.network is not None, test is not None)
    if settings.preset:
        settings = settings.for_colour() if classifier.plan.shape[2] == 3 else settings
        progress.note(
            "Departures from the paper: images are generated at the data's size, and sites check them for copies."
        )
    rows, network = count_images(federation, classifier.plan), classifier.build(parts.network, settings.seed)
    progress.stage("Training the classifier")
    start = weights_of(load_weights(network, given) if given else network)
    if has_batch_norm(start) and (adapted := settings.for_batch_norm()) is not settings:
        settings = adapted
        progress.note(
            f"The network has batch normalisation, so it is trained by Adam at {settings.training.learning_rate:g} "
            "and plain averaging, in place of the default optimisers."
        )
    training = train_classifier(
        federation, classifier, start, settings.training, parts.aggregator, settings.network.balance
    )
    shared: dict[str, Any] = {"classifier": classifier, "weights": training.best}
    load_weights(network, training.best)
    progress.stage("Scoring")
    sums = scored(classifier, network, test) if test else federation.sum(image_scores(**shared))
    scores, sites = described(classifier.target, sums), {} if test else federation.figures(image_figures(**shared))
    chosen = choose_background(federation, settings, classifier, training.best, network, rows["train"])
    audit = chosen.audit
    progress.stage("Explaining")
    maps = parts.explainer.expected_gradients(
        network, scaled(audit.probes), scaled(chosen.pixels), audit.samples, settings.seed
    )
    summary = {
        "task": "multiclass",
        "network": classifier.kind,
        "classes": classifier.plan.classes,
        "rows": rows | {"scored": scores["rows"] or 0},
        "scored_unit": "image",
        "metrics": scores["metrics"],
        "intervals": scores["intervals"],
        "sites": sites,
        "best_round": training.best_round,
        "history": training.history,
        "gan": chosen.gan,
        "importance": {},
        "fidelity": chosen.fidelity,
    }

    def page(summary: dict[str, Any]) -> Page:
        from fedlens.methods.fedshap_gan.report import image_page

        return image_page(summary, sums, chosen.samples, audit.probes, maps)

    card = ImageCard(classifier=classifier, samples=settings.explain.samples, seed=settings.seed)
    keep = partial(keep_image_result, **shared, probes=audit.probes, fraction=audit.fraction, pooled=audit.pooled)
    return Outcome(summary, image_files(card, training.best, chosen.pixels), page, lambda files: keep(files=files))


def _classifier(
    federation: Federation, settings: Settings, earlier: ImageCard | None, own: bool, tested: bool
) -> Classifier:
    """An earlier result keeps its size, its classes and its hold-out."""
    plan = earlier.classifier.plan if earlier else agree_on_images(federation, settings.data, settings.seed)
    kind: ClassifierKind = "own" if own else settings.network.kind or ("cnn" if plan.shape[2] == 1 else "resnet20")
    plan = plan.model_copy(update={"test": 0.0}) if tested else plan
    return Classifier(plan=plan, kind=earlier.classifier.kind if earlier else kind)


def steps(settings: Settings) -> list[Step[...]]:
    backgrounds: dict[str, list[Step[...]]] = {"moments": [class_moments], "gan": [class_totals, gan_update]}
    return [
        *(image_sizes, image_classes, image_counts, image_training.class_counts),
        *(image_training.classifier_update, image_training.image_validation, image_scores, image_figures),
        *(step for name, some in backgrounds.items() if settings.background.method in (name, "best") for step in some),
        *(feature_moments, image_copies, image_audit_sums),
    ]


METHOD = Method(
    name="fedshap_gan",
    settings=Settings,
    run=run,
    load=ImageResult,
    steps=steps,
    aggregator=lambda _settings: RowMean(),
    split=split_images,
    check=check_images,
    demo=Demo("the handwritten digits that scikit-learn ships (Alpaydin and Kaynak)", {}, write_demo_images),
    defaults=DEFAULTS,
    paper=PAPER,
)
