"""FedSHAP-GAN: FedAvg trains an image classifier, and synthetic images are its shared background."""

from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Literal

from pydantic import Field
from torch import nn

from fedlens.config import Section
from fedlens.data.holdout import part_counts, row_totals
from fedlens.data.labels import label_counts
from fedlens.errors import FedlensError, quoted
from fedlens.federation import Stage
from fedlens.files import Files
from fedlens.images.audit import measure_features
from fedlens.images.backbone import Backbone, Features, fetch_backbone
from fedlens.images.backgrounds import ImageBackground, ImageBackgroundSettings, choose_image_background
from fedlens.images.delivery import keep_image_result
from fedlens.images.gan import GanSettings, TrainedGan, train_gan
from fedlens.images.groups import Groups, describe_groups
from fedlens.images.head import fit_head
from fedlens.images.moments import Moments, gather_moments
from fedlens.images.networks import Classifier, ClassifierKind, in_blocks, stride_for
from fedlens.images.pictures import MAX_SIDE
from fedlens.images.pretrained import Pretrained, receive_backbone
from fedlens.images.public import packed_images, shown_images
from fedlens.images.reading import read_images
from fedlens.images.result import ImageCard, ImageResult, image_files
from fedlens.images.scores import score_classifier
from fedlens.images.site_images import ImageAgreement, ImageSettings, agree_on_images, scaled
from fedlens.images.training import train_classifier
from fedlens.learning import Trained, TrainingSettings
from fedlens.learning.networks import has_batch_norm
from fedlens.methods.base import AVERAGED_ADAM, Demo, Inputs, Job, JobSettings, Method, Outcome
from fedlens.report.page import Page
from fedlens.report.words import counted
from fedlens.results.folder import read_result
from fedlens.results.result import starting_point
from fedlens.results.summary import JobDetails, Summary, data_summary
from fedlens.simulation.demo import write_demo_images
from fedlens.simulation.splitting import Cut, split_images

_SAMPLES, _BACKBONE_SAMPLES = 2000, 96


class NetworkSettings(Section):
    kind: Literal["cnn", "resnet20"] | None = Field(None, description="By default cnn for grey images, else resnet20.")
    backbone: str | None = Field(
        None, description="A pretrained model: its Hugging Face name, or a folder on the server."
    )
    tune: int = Field(
        0, ge=0, description="How many of the backbone's last blocks are trained after the head is fitted."
    )
    balance: bool = Field(True, description="Correct each site's loss for its own mix of classes.")


class ExplainSettings(Section):
    samples: int | None = Field(
        None, ge=16, description="Gradients for each explained image: 2,000; 96 with a backbone."
    )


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

    def for_tuning(self) -> "Settings":
        """A backbone needs few and small steps, in each setting that still has its default."""
        usual = TrainingSettings.model_validate(DEFAULTS["training"])
        update = {
            name: value for name, value in _TUNING.items() if getattr(self.training, name) == getattr(usual, name)
        }
        return self.model_copy(update={"training": self.training.model_copy(update=update)})


DEFAULTS = {
    "training": dict(rounds=120, patience=20, steps=10, batch_size=32, learning_rate=0.06, weight_decay=1e-4, decay=0.6)
}
_BATCH_NORM = dict(AVERAGED_ADAM, learning_rate=0.002)
_TUNING = dict(AVERAGED_ADAM, rounds=20, patience=5, learning_rate=3e-5, weight_decay=0)
PAPER: dict[str, dict[str, object]] = {
    "data": dict(validation=0.2),
    "network": dict(balance=False),
    "training": dict(AVERAGED_ADAM, rounds=200, epochs=3, batch_size=64, learning_rate=0.001, weight_decay=0, decay=1),
    "gan": dict(
        rounds=200,
        patience=None,  # the paper names no rule, and the distance does not fall in the first 50 rounds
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


def _backbone(job: Job[Settings], earlier: ImageCard | None) -> Backbone | None:
    """Return the one that is asked for, or that an earlier result has."""
    network, start = job.settings.network, job.inputs.start
    if start and earlier and isinstance(earlier.model, Pretrained):
        backbone = Backbone.read(read_result(start)[1])
        if network.backbone and Path(network.backbone).name != Path(backbone.name).name:
            raise FedlensError(f"--start brings the backbone {backbone.name}. Leave network.backbone out.")
        return backbone
    if not network.backbone:
        if network.tune:
            raise FedlensError("network.tune counts a backbone's blocks. Name one with network.backbone.")
        return None
    if start or job.components.network is not None or network.kind:
        raise FedlensError("network.backbone is the whole network. Leave out network.kind, --network and --start.")
    job.federation.progress.stage("Fetching the backbone")
    return fetch_backbone(network.backbone)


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


def _train_on_backbone(
    job: Job[Settings], features: Features, agreed: ImageAgreement, earlier: Classifier | None
) -> Trained[Classifier]:
    """An `earlier` model that was tuned goes on being tuned. One that was not gets its head anew."""
    federation, settings, tune = job.federation, job.settings, job.settings.network.tune
    if earlier and settings.training.rounds == 0:
        return Trained(earlier)
    if isinstance(earlier, Pretrained) and earlier.tuned:
        start = earlier
    else:
        blocks = Pretrained(plan=agreed.plan, tuned=tune).initialised(features, settings.seed)
        head = fit_head(federation, plan=agreed.plan, people=agreed.people, backbone=features.digest)
        start = blocks.with_weights(blocks.weights | head.weights)
    if not start.tuned:
        return Trained(start)
    training = settings.for_tuning().training
    federation.progress.note(
        f"The backbone's last {counted(start.tuned, 'block')} and the head are tuned by {training.optimiser} at "
        f"{training.learning_rate:g}, for at most {counted(training.rounds or 0, 'round')}."
    )
    components = replace(job.components, network=features)
    return train_classifier(federation, components, start=start, settings=training, balance=settings.network.balance)


def _background(
    job: Job[Settings], settings: Settings, network: nn.Module, model: Classifier, groups: Groups, rows: int
) -> tuple[ImageBackground, JobDetails]:
    federation, plan, details = job.federation, model.plan, JobDetails()
    chosen = settings.background.filled(plan.shape, backbone=isinstance(model, Pretrained))
    real = measure_features(federation, model=model)
    sources = dict[str, Moments | TrainedGan]()
    if chosen.method != "gan":
        sources["moments"] = gather_moments(federation, plan=plan, groups=groups)
    if chosen.method != "moments":
        gan = sources["gan"] = train_gan(
            federation, network, plan=plan, groups=groups, settings=settings.gan, real=real
        )
        details["gan"] = {"history": gan.trained.history, "best_round": gan.trained.best_round}
    found = choose_image_background(
        federation, network, model=model, sources=sources, real=real, rows=rows, settings=chosen
    )
    return found, details


def run(job: Job[Settings]) -> Outcome:
    federation = job.federation
    settings = job.settings
    inputs = job.inputs
    own = job.components.network
    earlier, weights = starting_point(inputs.start, ImageCard, settings.training.rounds)
    backbone, kept = _backbone(job, earlier), earlier.model if earlier else None
    agreed = agree_on_images(
        federation,
        settings=settings.data,
        earlier=kept.plan if kept else None,
        tested_outside=bool(inputs.test),
        backbone_side=backbone.side if backbone else None,
    )
    plan, kept = agreed.plan, kept and kept.model_copy(update={"plan": agreed.plan})
    # These are read now, so that a fault in them shows before training.
    test = plan.read_labelled(inputs.test)[0] if inputs.test else None
    public = shown_images(inputs.public, plan.source).shaped(plan.shape) if inputs.public else None
    groups = describe_groups(federation, plan=plan)
    if settings.preset:
        settings = settings.for_colour() if plan.shape[2] == 3 else settings
        federation.progress.note(
            "Departures from the paper: images are generated at the data's size, and sites check them for copies."
        )
    files, details = Files(), JobDetails()
    if backbone:
        backbone = backbone if kept else backbone.for_images(max(plan.shape[:2]), enlarge=not settings.data.size)
        files, details["backbone"], own = backbone.files(), backbone.name, Features(backbone)
        federation.tell(receive_backbone(files=files))
        trained = _train_on_backbone(job, own, agreed, kept)
    else:
        kind: ClassifierKind = settings.network.kind or ("cnn" if plan.shape[2] == 1 else "resnet20")
        start = kept or Classifier(
            plan=plan, kind=kind if own is None else "own", stride=stride_for(plan.shape), weights=weights
        )
        trained = _train(job, settings, start)
    model, network = trained.model, trained.model.network(own)
    scored = score_classifier(federation, network, model=model, test=test)
    details.update({"network": model.kind, "by_class": scored.by_class})
    details["baselines"] = {"constant": scored.baseline} if scored.baseline else {}
    background, of_the_gan = _background(job, settings, network, model, groups, agreed.rows["train"])
    samples = settings.explain.samples or (_BACKBONE_SAMPLES if backbone else _SAMPLES)
    logits = in_blocks(network, background.pixels)
    in_reports = min(samples, background.audit_samples)

    def page(summary: Summary) -> Page:
        from fedlens.images.report import image_page

        shown = background.audit.probes if public is None else public
        maps = job.components.explainer.expected_gradients(
            network, scaled(shown), scaled(background.pixels), in_reports, settings.seed
        )
        return image_page(summary, scored.scores.sums, background.samples, shown, maps, public=public is not None)

    data = data_summary("multiclass", agreed.rows, "image", plan.classes)
    files |= image_files(ImageCard(model=model, samples=samples, seed=settings.seed), background.pixels, logits)
    delivery = partial(keep_image_result, model=model, audit=background.audit, samples=in_reports)
    return Outcome(data, scored.scores, trained, {}, background.fidelity, files, page, delivery, details | of_the_gan)


def stages(settings: Settings) -> list[Stage[..., Any]]:
    backbone = bool(settings.network.backbone)
    method = settings.background.filled((1,), backbone=backbone).method
    sources: dict[str, Stage[..., Any]] = {"moments": gather_moments, "gan": train_gan}
    chosen = [source for name, source in sources.items() if method in (name, "best")]
    training: list[Stage[..., Any]] = [fit_head] if backbone else []
    if not backbone or settings.network.tune:
        training.append(train_classifier)
    first: list[Stage[..., Any]] = [agree_on_images, describe_groups, *training, score_classifier]
    return [*first, measure_features, *chosen, choose_image_background]


def check(job: Job[Settings], path: Path) -> list[dict[str, str]]:
    settings, say = job.settings, job.federation.progress.note
    side = MAX_SIDE if settings.network.backbone else None
    agreed = agree_on_images(job.federation, settings=settings.data, backbone_side=side)
    images, plan = read_images(path, agreed.plan.source), agreed.plan
    rows = row_totals(part_counts(plan.parts(images, plan.persons(images))))
    say(f"{rows['train']:,} images to train, {rows['validation']:,} to validate, {rows['test']:,} to test.")
    if images.skipped:
        say(f"The files that are not read begin with {quoted(images.skipped[:5])}.")
    return [
        {
            "Class": name,
            "Images": f"{count:,.0f}",
            "Named to the server": "yes" if name in agreed.plan.classes else "no",
        }
        for name, count in label_counts(images.labels).items()
    ]


def split(settings: Settings, cut: Cut, inputs: Inputs) -> tuple[dict[str, Path], Inputs]:
    return split_images(cut, settings.data.source()), inputs


def packed_public(settings: Settings, path: Path) -> tuple[str, bytes]:
    return "images.npz", packed_images(path, settings.data.source(max([MAX_SIDE, *settings.data.size])))


DEMO = Demo("the handwritten digits that scikit-learn ships (Alpaydin and Kaynak)", {}, write_demo_images)
METHOD = Method(
    "fedshap_gan", Settings, run, stages, ImageResult, split, check, DEMO, DEFAULTS, PAPER, packed_public=packed_public
)
