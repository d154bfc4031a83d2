from collections.abc import Sequence

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

from foveal._native import Load

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 150, 600)


class Metrics:
    def __init__(self) -> None:
        self.registry = own = CollectorRegistry()
        ProcessCollector(registry=own)

        def latency(name: str, meaning: str) -> Histogram:
            return Histogram(f"foveal_{name}_seconds", meaning, registry=own, buckets=_SECONDS)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"foveal_{name}", meaning, labels, registry=own)

        self.first_token = latency("first_token", "From a request's arrival to its first token.")
        self.between_tokens = latency("between_tokens", "From one token of a reply to the next.")
        self.prompt_tokens = counter("prompt_tokens", "Of the prompts that were read.")
        self.cached_tokens = counter("cached_tokens", "Of those, found in the cache.")
        self.generated_tokens = counter("generated_tokens", "Of all replies.")
        self.draft_tokens = counter(
            "draft_tokens", "That were verified, in replies that have ended."
        )
        self.accepted_draft_tokens = counter("accepted_draft_tokens", "Of those.")
        self.replies = counter("replies", "That have ended.", "reason")
        self.refusals = counter("refusals", "Requests that got an error.", "status")
        self._sequences = Gauge("foveal_sequences", "In the engine.", ["state"], registry=own)
        self._pages = Gauge("foveal_pages", "Of the cache.", ["state"], registry=own)
        self._images = Gauge(
            "foveal_encoded_images", "Or tiles, by the models that are loaded.", registry=own
        )

    def observe(self, loads: Sequence[Load], requested: int) -> None:
        """Of the replies that are `requested`, some may have reached no engine yet."""
        running, used = sum(it.running for it in loads), sum(it.used_pages for it in loads)
        waiting, evictable = (
            sum(it.waiting for it in loads),
            sum(it.evictable_pages for it in loads),
        )
        self._sequences.labels("running").set(running)
        self._sequences.labels("waiting").set(max(waiting, requested - running))
        self._images.set(sum(it.encoded_images for it in loads))
        self._pages.labels("used").set(used)
        self._pages.labels("evictable").set(evictable)
        self._pages.labels("free").set(sum(it.pages for it in loads) - used - evictable)
