"""Reads the gateway's metrics."""

from prometheus_client.parser import text_string_to_metric_families


def samples(client):
    return [one for family in text_string_to_metric_families(client.get("/metrics").text) for one in family.samples]


def total(found, name, **labels):
    return sum(sample.value for sample in found if sample.name == name and labels.items() <= sample.labels.items())


def metric(client, name, **labels):
    return total(samples(client), name, **labels)


def has_merged(client, service):
    """Both counts come from one scrape, since another worker's lag behind."""
    found = samples(client)
    requests, calls = (total(found, f"tritongate_merged_requests_{part}", service=service) for part in ("sum", "count"))
    return requests > calls
