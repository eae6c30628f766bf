"""Attribution, edges, circuits and path patching."""

from probekit_circuits.attention import draw_attention
from probekit_circuits.drawing import draw_circuit
from probekit_circuits.edges import score_edges

__all__ = ["draw_attention", "draw_circuit", "score_edges"]
