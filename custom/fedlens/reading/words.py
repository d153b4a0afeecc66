"""The words that cells use for a missing value, and for yes and no. All are in lower case."""

from string import ascii_lowercase

MISSING = ("", "?", "na", "n/a", "nan", "null", "#n/a", "<na>", "nat", "\\n")
"""Missing in any column."""

SPSS_MISSING = "#null!"
PACKAGE_MARKS = (".", "._", *(f".{letter}" for letter in ascii_lowercase), SPSS_MISSING)
"""How SAS, Stata and SPSS write a missing number."""

DASHES = ("-", "--", "---", "–", "—")
NO_NUMBER = (*MISSING, *PACKAGE_MARKS, *DASHES, "none", "n.a.", "#div/0!", "#value!", "#num!", "inf", "-inf", "+inf")
"""Missing among numbers. Among text the further ones are labels, as "none" is for a medication."""

NO_OUTCOME = ("unknown", "unlabelled", "unlabeled", "pending", "missing", *PACKAGE_MARKS)
"""Not a negative outcome, where the user has named the positive ones."""

YES = ("1", "true", "yes", "y", "positive", "pos", "wahr", "ja", "vrai", "oui", "t", "+")
NO = ("0", "false", "no", "n", "negative", "neg", "falsch", "nein", "faux", "non", "f", "-")
"""Where sites say the same in different words, the earliest one here is shown."""
