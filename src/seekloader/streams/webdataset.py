"""webdataset's pipelines: which of their stages a second run cannot repeat."""

from typing import Any

from seekloader.objects.recognise import is_a

_OF = ("webdataset",)


def unrepeatable_stage(stage: Any) -> str | None:
    """What to change, if this stage or one inside it draws a seed from the clock."""
    if is_a(stage, "FilterFunction", of=_OF) and getattr(stage.f, "__name__", "") == "_shuffle":
        if len(stage.args) < 3 and stage.kw.get("seed") is None and stage.kw.get("rng") is None:
            return (
                "Its shuffle() has no seed. Pass seed=, or rng=random for a new order each epoch."
            )
    elif is_a(stage, "ResampledShards", of=_OF) and not stage.deterministic:
        return "It resamples its shards by the clock. Use ResampledShards(deterministic=True)."
    elif is_a(stage, "DataPipeline", "RandomMix", "RoundRobin", of=_OF):
        inner = vars(stage).get("pipeline") or vars(stage).get("datasets") or ()
        return next(filter(None, map(unrepeatable_stage, inner)), None)
    return None
