"""Dynamo records a call as one node, and the later stages trace through it to the operator."""

import torch

from faltung.torch._convolve import serve_or_hand_back

opaque = torch.compiler.allow_in_graph(serve_or_hand_back)
