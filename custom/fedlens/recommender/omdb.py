"""A catalogue from the OMDb API. Replies are cached, so a run that stops goes on where it was."""

import json
import re
import time
import urllib.error
import urllib.parse
import urllib.request
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from http.client import HTTPException
from pathlib import Path
from typing import Any

import pandas as pd

from fedlens.arrays import fingerprint
from fedlens.errors import FedlensError
from fedlens.files import write_file

DAILY_LIMIT = 1000  # of a free key
_FIELDS = dict(
    item_id="imdbID", title="Title", year="Year", genres="Genre", directors="Director", cast="Actors", plot="Plot"
)
_ABSENT = re.compile("not found|incorrect imdb id", re.IGNORECASE)
_PASSING = re.compile("error getting data", re.IGNORECASE)  # which it also says of some identifiers that it lacks
_ATTEMPTS = 3


@dataclass(frozen=True)
class Omdb:
    """The key goes into requests and nowhere else: no message quotes an address or a raw reply."""

    key: Callable[[], str]
    cache: Path
    limit: int = DAILY_LIMIT
    address: str = "https://www.omdbapi.com/"
    pause: float = 0.1

    def catalogue(self, wanted: Sequence[str]) -> tuple[pd.DataFrame, list[str], list[str]]:
        """Return the table of `wanted` IMDb identifiers or titles, those that OMDb lacks, and those it failed on."""
        rows, absent, failed, requests = [], [], [], 0
        for number, name in enumerate(wanted):
            path = self.cache / f"{fingerprint(name)}.json"
            if not (reply := json.loads(path.read_bytes()) if path.exists() else {}):
                if (requests := requests + 1) > self.limit:
                    raise FedlensError(
                        f"Stopped at --limit, with {number:,} of {len(wanted):,} items. Run it again tomorrow to go on."
                    )
                if reply := self._fetch(name):
                    write_file(path, json.dumps(reply).encode())
            if not reply:
                failed.append(name)
            elif "absent" in reply:
                absent.append(name)
            else:
                rows.append([reply[field] if reply.get(field, "N/A") != "N/A" else "" for field in _FIELDS.values()])
        return pd.DataFrame(rows, columns=list(_FIELDS)).drop_duplicates("item_id"), absent, failed

    def _fetch(self, name: str) -> dict[str, Any]:
        """Return nothing where another try may give more."""
        query = {"i" if re.fullmatch(r"tt\d+", name) else "t": name, "plot": "full", "apikey": self.key()}
        if dated := re.fullmatch(r"(.+?)\s*\((\d{4})\)", name):
            query |= {"t": dated[1], "y": dated[2]}
        reply = self._get(f"{self.address}?{urllib.parse.urlencode(query)}")
        if reply.get("Response") == "True":
            return {field: reply[field] for field in _FIELDS.values() if field in reply}
        if _ABSENT.search(error := str(reply.get("Error"))):
            return {"absent": True}
        if _PASSING.search(error):
            return {}
        raise FedlensError(f"OMDb answered: {error.replace(self.key(), '…')} What was fetched is kept.")

    def _get(self, address: str) -> dict[str, Any]:
        for attempt in range(_ATTEMPTS):
            time.sleep(self.pause * 10**attempt)
            try:
                try:
                    response = urllib.request.urlopen(address, timeout=30)
                except urllib.error.HTTPError as refusal:  # a wrong key and a spent limit come as 401, with a body
                    response = refusal
                with response:
                    return dict(json.load(response))
            except (OSError, ValueError, TypeError, HTTPException):
                continue
        raise FedlensError("OMDb cannot be reached, or gives no JSON. What was fetched is kept for the next run.")
