"""Errors that users are meant to read, and the fixed sentences in which a site may report one."""

from collections.abc import Iterable
from difflib import get_close_matches


class FedlensError(Exception):
    """A failure whose message names the cause and says what to do."""


# Only a code and a subject travel to the server. The subject is a column, setting or step that the server named.
REASONS = {
    "no_dataset": "has no data set called '{}'. Its administrator adds one under 'datasets' in local/fedlens.json",
    "bad_config": "cannot read its local/fedlens.json. Its administrator should run `fedlens site` again",
    "no_file": "cannot find or open its data file. Check the path given for this site",
    "unreadable": "cannot read its data file as a table. Run `fedlens check` on the file at that site",
    "bad_images": "cannot read its images. `fedlens check --job fedshap_gan` at that site names the file",
    "repeated_people": "has several images of one person, which could both train and score the model. Say whose each "
    "is with data.group, for which `fedlens check --job fedshap_gan` at that site suggests a value",
    "no_patient": "has images for which data.group finds no patient. `fedlens check --job fedshap_gan` at that site "
    "names one",
    "too_many_pixels": "would hold more than the limit of 8 GiB of pixels. Lower data.size",
    "bad_tables": "cannot read its users and interactions. Run `fedlens check --job ears_xtsk` on them at that site",
    "ambiguous_numbers": "has numbers that read two ways, like 1,234. Set data.decimal to point or comma",
    "no_target": "has no column '{}'. Check the target's name; for a file without a header give its position",
    "no_column": "has no column '{}'. Add it to the file, or leave it out everywhere with data.drop",
    "wrong_names": "has a file whose number of columns differs from data.names. List one name for each column",
    "not_numeric": "has text in the numeric column '{0}'. Correct it, declare it missing with data.missing.{0}=TEXT, "
    "or set data.types.{0}=categorical",
    "repeated_column": "has two columns of one name. `fedlens check` at that site names them, for data.drop",
    "not_time": "has something other than numbers, or dates such as 2024-12-31, in the time column '{}'. Correct "
    "those cells, or leave out data.time",
    "ambiguous_dates": "has dates that read two ways in '{}', like 01/02/2024. Set data.date_order to dmy or mdy",
    "too_few_rows": "has too few usable rows to hide them in a statistic. Leave this site out or give it more rows",
    "no_interactions": "has too few users with a positive interaction on an item of the catalogue. Check that its "
    "item_id values are the catalogue's, and data.threshold",
    "wrong_group": "requires data.group to name the column that tells whose rows are whose. Ask its "
    "administrator which column that is",
    "not_finite": "computed a value that is not finite in step '{}'. If training diverged, lower "
    "training.learning_rate",
    "out_of_range": "computed a value outside the range of step '{}'. If training diverged, lower "
    "training.learning_rate; otherwise rescale very large columns",
    "wrong_shape": "computed an answer of the wrong shape in step '{}'. Check the site's result filters",
    "unknown_step": "has no step '{}'. Install the same fedlens version as the server",
    "no_gate": "refuses to run: fedlens.flare.gate.GateFilter must be the last result filter of every task",
    "network": "cannot use the job's network. Its client config needs the same network component as the server's",
    "no_extra": "lacks a library that this model needs. Install it there with: pip install 'fedlens[{}]'",
    "not_whole": "has a blank or a fraction in '{}', which the ONNX model takes as whole numbers. Correct those "
    "cells, or export the model with a float input",
    "model_failed": "gets no prediction from the ONNX model for some rows, as at a blank or a category that it does "
    "not know. The details are in errors.log in that site's fedlens state folder",
    "policy": "refuses the job because of '{}' in its policy. Only its administrator can change that",
    "no_mechanism": "refuses step '{}', which has no privacy mechanism of the kind that the job promises. "
    "Install the same fedlens version as the server; a step of your own must declare `under` and its `sensitivity`",
    "undeclared": "refuses step '{}', which does not declare what one person adds to its cells. See "
    "docs/architecture.md",
    "untrusted": "shares its privacy noise with other sites, and this job masks its sums among too few of them. It "
    "needs one site more than 'trusted_sites' in the sites' policies",
    "bent_noise": "shares its privacy noise with other sites, so nothing may change its answer in step '{}'. Remove "
    "the result filter that does, or set 'trusted_sites' to 0",
    "budget": "has too little privacy budget left for this job, beside those that have run or are running. Lower "
    "privacy.epsilon, or ask its administrator",
    "ledger": "finds its privacy ledger damaged, so it releases nothing. Its administrator must restore the file",
    "stored_answer": "finds a noised answer that it had stored for this run damaged. errors.log there names the file. "
    "If its administrator deletes it, the resumed job draws that noise anew and pays for it again",
    "no_gpu": "finds no GPU, though the job or its own config asks for one. Check its driver, that its torch is built "
    "for CUDA, and 'device' in its local/fedlens.json",
    "old_gpu": "has a GPU that is too old for its torch. Install a build of torch for that card there, or export the "
    "job without --gpus",
    "gpu_memory": "ran out of memory on its GPU. Export the job with more --gpu-memory, or lower training.batch_size "
    "or data.size",
    "protocol": "received a message out of order ({}). Submit the job again",
    "disk": "cannot write to its fedlens state folder. Free some disk space there, then resume the job",
    "internal": "failed in step '{}'. The details are in errors.log in that site's fedlens state folder",
}


class Refusal(FedlensError):
    """A failure at a site. Its text, `detail`, may quote cells and paths and so stays at the site."""

    def __init__(self, code: str, subject: str = "", detail: str = "") -> None:
        self.code, self.subject = code, subject
        super().__init__(detail or f"This site {REASONS[code].format(subject)}.")


class SiteFailure(FedlensError):
    """A site's refusal as the server sees it."""

    def __init__(self, site: str, code: str, subject: str) -> None:
        self.site, self.code = site, code
        super().__init__(f"Site '{site}' {REASONS.get(code, REASONS['internal']).format(subject)}.")


class SitesLost(FedlensError):
    """Sites that died, stalled or could not be reached."""

    def __init__(self, sites: Iterable[str], cause: str) -> None:
        self.sites = sorted(sites)
        super().__init__(
            f"Lost contact with site {quoted(self.sites)}: {cause}. Bring it back, then resume the job "
            "(`fedlens run --resume`, or submit it again)."
        )


def quoted(names: Iterable[object]) -> str:
    return ", ".join(f"'{name}'" for name in names)


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing when no choice is near."""
    nearest = get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""
