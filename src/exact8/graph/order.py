"""Puts nodes in an order in which they can run."""

from __future__ import annotations

import heapq

from .model import ModelError, Node, names_read


def sorted_nodes(nodes: list[Node]) -> list[Node]:
    """Each after those that it reads. An order that is already valid is kept."""
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs if name}
    awaited = [{producers[name] for name in names_read(node) if name in producers} for node in nodes]
    readers: list[list[int]] = [[] for _ in nodes]
    for index, sources in enumerate(awaited):
        for source in sources:
            readers[source].append(index)

    ready = [index for index, sources in enumerate(awaited) if not sources]
    result = []
    while ready:
        index = heapq.heappop(ready)
        result.append(nodes[index])
        for reader in readers[index]:
            awaited[reader].remove(index)
            if not awaited[reader]:
                heapq.heappush(ready, reader)
    if len(result) < len(nodes):
        raise ModelError(f"the graph has a cycle through {nodes[_on_cycle(awaited)]}")
    return result


def _on_cycle(awaited: list[set[int]]) -> int:
    """Every node that is left awaits another, so walking back from one must come round."""
    index = next(index for index, sources in enumerate(awaited) if sources)
    seen = set()
    while index not in seen:
        seen.add(index)
        index = min(awaited[index])
    return index
