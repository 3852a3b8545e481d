"""Prices and costs. An amount is GPUs times milliseconds times a rate, as an exact decimal."""

from gpufleet.history.reports.question import Question
from gpufleet.history.tables import text, timestamp

AMOUNT = "decimal(38, 16)"
_CENT = 36_000
"""As an amount."""


def rate(q: Question, **own: str) -> str:
    """The price of a GPU-hour of `m`, from the start of `s`, or null."""
    zone, values = q.settings.zone, q.values(**own)
    ranked = sorted(q.settings.rates, key=lambda each: each.period(zone)[1])
    ranked.sort(key=lambda each: each.period(zone)[0], reverse=True)
    ranked.sort(key=lambda each: (each.cloud is None, each.purchase_option is None))
    cases = []
    for each in ranked:
        fits = [f"lower({values[column]}) = {text(value)}" for column, value in each.conditions.items()]
        if each.since or each.until:
            fits.append("s.t0 >= {} AND s.t0 < {}".format(*map(timestamp, each.period(zone))))
        cases.append(f"WHEN {' AND '.join(fits)} THEN CAST('{each.per_gpu_hour:.8f}' AS decimal(18, 8))")
    return f"CASE {' '.join(cases)} END" if cases else "CAST(NULL AS decimal(18, 8))"


def amount(gpus: str, milliseconds: str, rate: str) -> str:
    return f"CAST({gpus} AS decimal(18, 8)) * {rate} * CAST({milliseconds} AS decimal(20, 0))"


def shared_out(q: Question, name: str, *more_keys: str) -> str:
    """A column of amounts as money. The spare cents go to the largest remainders, so rows add up exactly.

    A view does this month by month, so that a month's rows stay as they are, and add up to its report.
    """
    months = [f"substr({q.keys[q.by.index(period)]}, 1, 7)" for period in q.periods]
    among = "" if q.window or not months else f"PARTITION BY {months[0]}"
    exact = f"coalesce({name}, 0)"
    rest = f"{exact} % {_CENT}"
    spare = f"floor(CAST(sum({rest}) OVER ({among}) AS double) / {_CENT} + 0.5e0)"
    place = f"row_number() OVER ({among} ORDER BY {', '.join([f'{rest} DESC', *q.keys, *more_keys])})"
    cents = (
        f"round(CAST({exact} - {rest} AS double) / {_CENT}) + CASE WHEN {place} <= {spare} THEN 1 ELSE 0 END"
    )
    return f"CAST(CAST({cents} AS decimal(18, 0)) * CAST('0.01' AS decimal(3, 2)) AS decimal(18, 2))"


def if_whole(q: Question, is_whole: str, money: str) -> str:
    """A cost that is not known is null. In a view it is NaN, since a sum would pass over a null."""
    unknown = "NULL" if q.window else "CAST('NaN' AS double)"
    return f"CASE WHEN {is_whole} THEN CAST({money} AS double) ELSE {unknown} END"


def currency(q: Question) -> str:
    return f"CAST({text(q.settings.currency.upper())} AS varchar) AS currency"
