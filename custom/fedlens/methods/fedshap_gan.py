"""FedSHAP-GAN: FedAvg trains an image classifier, and synthetic images are its shared background."""

from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from fedlens.config import Section
from fedlens.data.labels import label_counts
from fedlens.errors import FedlensError
from fedlens.federation import Stage
from fedlens.images.audit import keep_image_result, measure_features
from fedlens.images.backgrounds import ImageBackgroundSettings, choose_image_background
from fedlens.images.gan import GanSettings, TrainedGan, train_gan
from fedlens.images.groups import describe_groups
from fedlens.images.moments import Moments, gather_moments
from fedlens.images.networks import Classifier, ClassifierKind
from fedlens.images.reading import read_images
from fedlens.images.result import ImageCard, ImageResult, image_files
from fedlens.images.site_images import ImageSettings, agree_on_images, scaled
from fedlens.images.training import score_classifier, train_classifier
from fedlens.learning import Trained, TrainingSettings
from fedlens.learning.networks import has_batch_norm
from fedlens.methods.base import AVERAGED_ADAM, Demo, Inputs, Job, JobSettings, Method, Outcome
from fedlens.report.page import Page
from fedlens.results.result import starting_point
from fedlens.results.summary import JobDetails, Summary, data_summary
from fedlens.simulation.demo import write_demo_images
from fedlens.simulation.splitting import Cut, split_images


class NetworkSettings(Section):
    kind: Literal["cnn", "resnet20"] | None = Field(None, description="By default cnn for grey images, else resnet20.")
    balance: bool = Field(True, description="Correct each site's loss for its own mix of classes.")


class ExplainSettings(Section):
    samples: int = Field(2000, ge=16, description="Gradients for each explained image.")


class Settings(JobSettings):
    data: ImageSettings = ImageSettings()
    network: NetworkSettings = NetworkSettings()
    training: TrainingSettings = TrainingSettings()
    gan: GanSettings = GanSettings()
    background: ImageBackgroundSettings = ImageBackgroundSettings()
    explain: ExplainSettings = ExplainSettings()

    after_training = ("gan", "background", "explain")

    def for_colour(self) -> "Settings":
        """Under the preset: the paper's CIFAR-10 schedule, in each setting that still has its MNIST value."""
        sections = {}
        for key, changes in _PAPER_COLOUR.items():
            section = getattr(self, key)
            update = {name: value for name, value in changes.items() if getattr(section, name) == PAPER[key][name]}
            sections[key] = section.model_copy(update=update)
        return self.model_copy(update=sections)

    def for_batch_norm(self) -> "Settings":
        """Momentum at the server would carry the weights away from the statistics that the sites measured for them."""
        usual = TrainingSettings.model_validate(DEFAULTS["training"])
        if any(getattr(self.training, name) != getattr(usual, name) for name in _BATCH_NORM):
            return self
        return self.model_copy(update={"training": self.training.model_copy(update=_BATCH_NORM)})


DEFAULTS = {
    "training": dict(rounds=120, patience=20, steps=10, batch_size=32, learning_rate=0.06, weight_decay=1e-4, decay=0.6)
}
_BATCH_NORM = dict(AVERAGED_ADAM, learning_rate=0.002)
PAPER: dict[str, dict[str, object]] = {
    "data": dict(validation=0.2),
    "network": dict(balance=False),
    "training": dict(AVERAGED_ADAM, rounds=200, epochs=3, batch_size=64, learning_rate=0.001, weight_decay=0, decay=1),
    "gan": dict(
        rounds=200,
        patience=50,
        epochs=1,
        batch_size=64,
        generator_rate=2e-4,
        discriminator_rate=1e-4,
        conditional=False,
        matching=0,
    ),
    "background": dict(method="gan", size=6000),
}
_PAPER_COLOUR: dict[str, dict[str, object]] = {
    "training": dict(epochs=10, batch_size=32),
    "gan": dict(rounds=600, batch_size=128, discriminator_rate=2e-4),
    "background": dict(size=5000),
}


def _train(job: Job[Settings], settings: Settings, start: Classifier) -> Trained[Classifier]:
    batch_norm = has_batch_norm(start.initialised(job.components.network, settings.seed).weights)
    training = settings.for_batch_norm().training if batch_norm else settings.training
    if training != settings.training:
        job.federation.progress.note(
            f"The network has batch normalisation, so it is trained by Adam at {training.learning_rate:g} and plain "
            "averaging, in place of the default optimisers."
        )
    balance = settings.network.balance
    return train_classifier(job.federation, job.components, start=start, settings=training, balance=balance)


def run(job: Job[Settings]) -> Outcome:
    federation, settings, inputs, own = job.federation, job.settings, job.inputs, job.components.network
    if inputs.public:
        raise FedlensError("--public is for jobs on tables, and for the recommender's catalogue.")
    earlier, weights = starting_point(inputs.start, ImageCard, settings.training.rounds)
    test, kept = read_images(inputs.test) if inputs.test else None, earlier.model if earlier else None
    plan, rows = agree_on_images(
        federation, settings=settings.data, earlier=kept.plan if kept else None, tested_outside=bool(test)
    )
    if test:  # so that a fault in the test images shows before training
        plan.labelled(test)
    groups = describe_groups(federation, plan=plan)
    if settings.preset:
        settings = settings.for_colour() if plan.shape[2] == 3 else settings
        federation.progress.note(
            "Departures from the paper: images are generated at the data's size, and sites check them for copies."
        )
    kind: ClassifierKind = settings.network.kind or ("cnn" if plan.shape[2] == 1 else "resnet20")
    start = kept or Classifier(plan=plan, kind=kind if own is None else "own", weights=weights)
    trained = _train(job, settings, start.model_copy(update={"plan": plan}))
    model, network = trained.model, trained.model.network(own)
    scores = score_classifier(federation, network, model=model, test=test)
    real, details = measure_features(federation, model=model), JobDetails(network=model.kind)
    sources: dict[str, Moments | TrainedGan] = {}
    if settings.background.method != "gan":
        sources["moments"] = gather_moments(federation, plan=plan, groups=groups)
    if settings.background.method != "moments":
        sources["gan"] = gan = train_gan(
            federation, network, plan=plan, groups=groups, settings=settings.gan, real=real
        )
        details["gan"] = {"history": gan.trained.history, "best_round": gan.trained.best_round}
    background = choose_image_background(
        federation, network, model=model, sources=sources, real=real, rows=rows["train"], settings=settings.background
    )

    def page(summary: Summary) -> Page:
        from fedlens.images.report import image_page

        probes, samples = background.audit.probes, settings.background.audit_samples
        maps = job.components.explainer.expected_gradients(
            network, scaled(probes), scaled(background.pixels), samples, settings.seed
        )
        return image_page(summary, scores.sums, background.samples, probes, maps)

    data = data_summary("multiclass", rows, "image", plan.classes)
    files = image_files(ImageCard(model=model, samples=settings.explain.samples, seed=settings.seed), background.pixels)
    delivery = partial(keep_image_result, model=model, audit=background.audit)
    return Outcome(data, scores, trained, {}, background.fidelity, files, page, delivery, details)


def stages(settings: Settings) -> list[Stage[..., Any]]:
    sources: dict[str, Stage[..., Any]] = {"moments": gather_moments, "gan": train_gan}
    chosen = [source for name, source in sources.items() if settings.background.method in (name, "best")]
    first: list[Stage[..., Any]] = [agree_on_images, describe_groups, train_classifier, score_classifier]
    return [*first, measure_features, *chosen, choose_image_background]


def check(job: Job[Settings], path: Path) -> list[dict[str, str]]:
    counts = label_counts(read_images(path).labels)
    plan, rows = agree_on_images(job.federation, settings=job.settings.data)
    job.federation.progress.say(
        f"{rows['train']:,} images to train, {rows['validation']:,} to validate, {rows['test']:,} to test."
    )
    return [
        {"Class": name, "Images": f"{count:,.0f}", "Named to the server": "yes" if name in plan.classes else "no"}
        for name, count in counts.items()
    ]


def split(_settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    return split_images(cut), inputs


DEMO = Demo("the handwritten digits that scikit-learn ships (Alpaydin and Kaynak)", {}, write_demo_images)
METHOD = Method("fedshap_gan", Settings, run, stages, ImageResult, split, check, DEMO, DEFAULTS, PAPER)
