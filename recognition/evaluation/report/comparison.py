"""Several models on one set: figures, intervals and differences, as JSON and as tables."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from recognition.evaluation.metrics.bootstrap import bootstrap
from recognition.evaluation.metrics.outcome import Outcome
from recognition.runs.results import MARK, SEEN_KEY
from recognition.terminal import ResultTable

FORMAT_VERSION = 1
ALL_PAIRS = "all_pairs"
UNMEASURABLE = "set too small"
_DECIDING = ("accuracy", "rank_1", "tar_at_far_1e-3", "tar_at_far_1e-2")
_ALIKE = "not measurably different from"
_RESAMPLED = {
    "people": "{count:,} people",
    "inferred people": "{count:,} people, inferred from the genuine pairs",
    "pairs": "{count:,} trials, taken to be independent",
}
_WORDS = {
    "accuracy": "Accuracy",
    "rank": "Rank",
    **{word: word.upper() for word in ("auc", "eer", "tar", "far", "tpir", "fpir")},
}


def compare(outcomes: Mapping[str, Outcome]) -> dict[str, Any]:
    """The first model's results, and every model's under "models". Differences are to the first."""
    first = next(iter(outcomes.values()))
    draws, resampled = bootstrap(list(outcomes.values()))
    models: dict[str, dict[str, Any]] = {}
    for (name, outcome), drawn in zip(outcomes.items(), draws, strict=True):
        models[name] = {
            "protocol": outcome.protocol,
            **outcome.figures,
            **outcome.details,
            "thresholds": outcome.thresholds,
            "intervals": {key: values.interval() for key, values in drawn.items()},
            "resampled": resampled,
        }
        if outcome is not first:
            is_twin = _has_same_scores(outcome, first)
            models[name]["differences"] = {
                key: {
                    "value": value - baseline,
                    "interval": (0.0, 0.0) if is_twin else (drawn[key] - draws[0][key]).interval(),
                }
                for key, value in outcome.figures.items()
                if key in drawn
                and value is not None
                and (baseline := first.figures[key]) is not None
            }
    comparison = {
        "format_version": FORMAT_VERSION,
        **next(iter(models.values())),
        "figures": list(first.figures),
        "models": models,
    }
    if wholes := {name: own.over_all_pairs for name, own in outcomes.items() if own.over_all_pairs}:
        for name, whole in wholes.items():
            whole.details[SEEN_KEY] = outcomes[name].details.get(SEEN_KEY, False)
        comparison[ALL_PAIRS] = compare(wholes)
    return comparison


def _has_same_scores(one: Outcome, other: Outcome) -> bool:
    """Such a model is the other one, and so differs from it on no set, however small this is."""
    # Over all pairs, only the genuine scores are kept.
    has_same_genuine = np.array_equal(one.roc.genuine, other.roc.genuine)
    return has_same_genuine and np.array_equal(one.scores, other.scores)


def tables(comparison: Mapping[str, Any]) -> list[ResultTable]:
    """The result of `compare`, for people."""
    models = {
        f"{name} ({MARK})" if model.get(SEEN_KEY) else name: model
        for name, model in comparison["models"].items()
    }
    found = [
        _figure_table(comparison["figures"], models),
        ResultTable(
            "The cosine thresholds behind those figures. For deployment, use `export --calibrate`",
            ["Threshold for", *models],
            [
                [label(key), *(f"{model['thresholds'][key]:.6f}" for model in models.values())]
                for key, threshold in comparison["thresholds"].items()
                if threshold is not None
            ],
        ),
        _group_table(models),
    ]
    if whole := comparison.get(ALL_PAIRS):
        table = tables(whole)[0]
        title = (
            f"Finer figures, from all {whole['pairs']:,} pairs that the images form. {table.title}"
        )
        found.insert(2, table._replace(title=title))
    return [table for table in found if table.rows]


def _figure_table(keys: list[str], models: Mapping[str, Any]) -> ResultTable:
    baseline, *others = models
    rows = [
        [
            label(key),
            *(_figure(model, key) for model in models.values()),
            *(_gain_text(_gain(models[name], key)) for name in others),
        ]
        for key in keys
    ]
    if models[baseline].get("accuracy_std") is not None:
        deviations = [f"{100 * model['accuracy_std']:.2f}" for model in models.values()]
        rows.insert(1, ["Deviation over folds", *deviations, *[""] * len(others)])
    header = ["Figure", *models, *(f"Gain over {name}" for name in others)]
    resampled = _RESAMPLED[models[baseline]["resampled"]["unit"]]
    title = "Percent, with 95% bootstrap intervals over " + resampled
    if any(model[key] in (0, 1) for model in models.values() for key in keys):
        title += ". Scores of 0 and 100 get a cautious interval, as errors may be too rare to see"
    return ResultTable(title.format(**models[baseline]["resampled"]), header, rows)


def _group_table(models: Mapping[str, Any]) -> ResultTable:
    rows = [
        [
            label(key),
            group,
            *(
                cell
                for model in models.values()
                for cell in _error_rates(model["groups"][key][group])
            ),
        ]
        for key, groups in next(iter(models.values())).get("groups", {}).items()
        for group in groups
    ]
    header = ["Threshold for", "Group", *(f"{m} {rate}" for m in models for rate in ("FAR", "FRR"))]
    return ResultTable("Error rates by group at a shared threshold, in percent", header, rows)


def _error_rates(rates: Mapping[str, Any]) -> list[str]:
    return [
        f"{100 * rates[rate]:.2f} ({rates[errors]} of {rates[pairs]})"
        if rates[pairs]
        else "no pairs"
        for rate, errors, pairs in (
            ("far", "false_accepts", "impostor_pairs"),
            ("frr", "false_rejects", "genuine_pairs"),
        )
    ]


def label(key: str) -> str:
    return " ".join(_WORDS.get(word, word) for word in key.split("_"))


def _figure(model: Mapping[str, Any], key: str) -> str:
    if model[key] is None:
        return UNMEASURABLE
    text = f"{100 * model[key]:.2f}"
    if 0 < model[key] < 1:  # It must not pass for a perfect score, whose interval is wider.
        text = {"0.00": "<0.01", "100.00": ">99.99"}.get(text, text)
    if key not in model["intervals"]:
        return text
    low, high = model["intervals"][key]
    return f"{text} [{100 * low:.2f}, {100 * high:.2f}]"


def _gain(other: Mapping[str, Any], key: str) -> list[float] | None:
    """The first model's over `other`, in points, and its interval. Higher is always better."""
    if (difference := other["differences"].get(key)) is None:
        return None
    factor = 100 if key == "eer" else -100
    ends = sorted(factor * end + 0.0 for end in difference["interval"])
    return [factor * difference["value"] + 0.0, *ends]  # Adding 0 takes the sign off a zero.


def _gain_text(gain: list[float] | None) -> str:
    return "" if gain is None else "{:+.2f} [{:+.2f}, {:+.2f}]".format(*gain)


def verdicts(set_name: str, comparison: Mapping[str, Any]) -> Iterator[str]:
    """A plain sentence on the first model, or one for each model that it is set against.

    All pairs decide between two models, unless only the drawn ones show a difference.
    """
    drawn = list(_verdicts(f"the set {set_name!r}", comparison))
    # For a single model, a second score of another kind would only confuse.
    if ALL_PAIRS not in comparison or len(comparison["models"]) == 1:
        yield from drawn
        return
    whole = list(_verdicts(f"all pairs of the set {set_name!r}", comparison[ALL_PAIRS]))
    if len(whole) != len(drawn):
        yield from drawn + whole
        return
    for of_drawn, of_whole in zip(drawn, whole, strict=True):
        yield of_drawn if _ALIKE in of_whole and _ALIKE not in of_drawn else of_whole


def _verdicts(set_name: str, comparison: Mapping[str, Any]) -> Iterator[str]:
    (first, model), *others = comparison["models"].items()
    keys = [key for key in (*_DECIDING, *comparison["figures"]) if key in model["intervals"]]
    is_seen = any(found.get(SEEN_KEY) for found in comparison["models"].values())
    caveat = " That proves little, as a model has trained on these people." * is_seen
    if keys and not others:
        low, high = model["intervals"][keys[0]]
        yield (
            f"On {set_name}, the model {first!r} scores {model[keys[0]]:.2%} ({label(keys[0])}). "
            f"The 95% interval is {low:.2%} to {high:.2%}.{caveat}"
        )
    for name, other in others if keys else ():
        if gain := _gain(other, keys[0]):
            words = "better than" if gain[1] > 0 else "worse than" if gain[2] < 0 else _ALIKE
            yield (
                f"On {set_name}, the model {first!r} is {words} {name!r}. It scores "
                f"{model[keys[0]]:.2%} against {other[keys[0]]:.2%} ({label(keys[0])}), a gain of "
                f"{_gain_text(gain)} points.{caveat}"
            )
