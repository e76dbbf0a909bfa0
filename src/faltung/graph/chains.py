"""Joining the launches of a depthwise layer and of its dense neighbours, where that pays.

It depends on sizes and plans, so it is done to launches. The nodes stay as they are.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise, takewhile
from math import prod

from faltung.algorithms.chains.choice import Chosen, Terms, choose_chain
from faltung.algorithms.chains.schedule import ChainSchedule
from faltung.graph.launches import Launch
from faltung.graph.lowering import Lowering
from faltung.graph.ops.channels import channels_last
from faltung.graph.ops.convolution import Convolution
from faltung.graph.ops.pointwise import Reduce
from faltung.graph.placed import ARENA, Buffer, Placed
from faltung.jit.steps import Stage, compile_program
from faltung.jit.target import host_target
from faltung.planner.pricing import prices_for
from faltung.problem.formula import COPY
from faltung.problem.nest import Slot
from faltung.runtime.program import Program

_X, _Y = Slot.X - 1, Slot.Y - 1  # among a convolution's operands


def join_chains(lowering: Lowering) -> None:
    """Replace its launches, and with them the lives of its buffers."""
    options, launches = lowering.options, lowering.launches
    if options.deterministic or options.algorithm:
        return
    if any(each.executable and each.executable.algorithm == "depthwise" for each in launches):
        _Joiner(lowering).run()


class _Joiner:
    def __init__(self, lowering: Lowering) -> None:
        options, target = lowering.options, host_target()
        self._lowering, self._given = lowering, list(lowering.launches)
        prices = prices_for(target, options)
        self._terms = Terms(target, prices, options.threads, options.workspace_limit)
        self._lives = {buffer: (buffer.first, buffer.last) for buffer in lowering.buffers}
        self._moved: dict[Buffer, Buffer] = {}

    def run(self) -> None:
        self._lowering.launches.clear()
        for buffer in self._lives:
            buffer.first = None
        at = 0
        while at < len(self._given):
            chain, threads = self._choose(self._linked(at))
            if chain:
                at += self._join(at, chain, threads)
            else:
                launch = self._given[at]
                self._lowering.append(launch._replace(operands=self._placed(launch.operands)))
                at += 1

    def _linked(self, at: int) -> list[Launch]:
        """Up to three convolutions, each of whose results only the next one reads, as its x."""
        links: list[Launch] = []
        for now, launch in enumerate(self._given[at : at + 3], at):
            op, plan = self._lowering.network.nodes[launch.node].op, launch.executable
            if not (plan and isinstance(op, Convolution) and op.kind == "forward"):
                break
            if len(plan.choices) != 1 or plan.choices[0].packs_ahead:
                break
            if links:
                x, *others = filter(None, launch.operands)
                is_private = self._lives.get(x.buffer) == (now - 1, now)
                is_private &= all(other.buffer is not x.buffer for other in others)
                if not is_private or x != _result(links[-1]):
                    break
            links.append(launch)
            if len(links) > 1 and _overwrites_input(links) and not _can_move(_result(launch)):
                return links[:-1]
        return links

    def _choose(self, links: Sequence[Launch]) -> Chosen:
        if len(links) < 2:
            return Chosen(None, 1)
        layers = [link.executable.choices[0].schedule for link in links if link.executable]
        site, key = self._lowering.site(links[0].node), ("chain", *map(id, layers))
        return site.memo(key, lambda: choose_chain(layers, self._terms))

    def _join(self, at: int, chain: ChainSchedule, threads: int) -> int:
        """Returns how many launches it has replaced."""
        lowering, links = self._lowering, self._given[at : at + 2 + bool(chain.tail)]
        layers, y = [self._placed(link.operands) for link in links], _result(links[-1])
        if _overwrites_input(links):
            self._moved[y.buffer] = Buffer(ARENA, size=y.buffer.size)
            lowering.buffers.append(self._moved[y.buffer])
            layers[-1][_Y] = y._replace(buffer=self._moved[y.buffer])
        for writer, reader in pairwise(layers):
            writer[_Y] = reader[_X] = None
        operands = [operand for layer in layers for operand in layer]
        joined = Launch(links[1].node, links[1].work, operands, (*links,), chain.description)
        pooling, op = self._pooling(at + len(links), y)
        if chain.tail or not op:
            lowering.append(joined._replace(work=self._program(at, chain, threads, False)))
            return len(links)
        site, (means,) = lowering.site(pooling[0].node), self._placed(pooling[-1].operands[:1])
        assert means
        shape = *y.shape[:2], 2 * chain.blocks, *[1] * (len(y.shape) - 3)
        sums = site.temporary(shape, channels_last(shape), chain.middle.nest.dtype)
        program = self._program(at, chain, threads, True)
        lowering.append(joined._replace(work=program, operands=[*operands, sums]))
        op.finish(site, sums, means, prod(y.shape[2:]))
        return len(links) + len(pooling)

    def _program(self, at: int, chain: ChainSchedule, threads: int, with_sums: bool) -> Program:
        def make() -> Program:
            return compile_program([Stage([chain.step(with_sums)], threads)], self._terms.target)

        return self._lowering.site(self._given[at].node).memo((id(chain), with_sums), make)

    def _pooling(self, at: int, image: Placed) -> tuple[list[Launch], Reduce | None]:
        """The launches from here on, if they sum or average each channel of an image."""
        if at == len(self._given):
            return [], None
        node, operands = self._given[at].node, self._given[at].operands
        op, axes = self._lowering.network.nodes[node].op, tuple(range(2, len(image.shape)))
        if not (isinstance(op, Reduce) and op.kind in ("sum", "mean")):
            return [], None
        if (op.axes, op.formula, operands[1]) != (axes, COPY, image.broadcast(image.shape)):
            return [], None
        own = takewhile(lambda launch: launch.node == node, self._given[at:])
        means = self._lowering.placed[node]  # which it copies, if it is an output twice
        return [launch for launch in own if means not in launch.operands[1:]], op

    def _placed(self, operands: Sequence[Placed | None]) -> list[Placed | None]:
        return [each and self._moved_to(each) for each in operands]

    def _moved_to(self, placed: Placed) -> Placed:
        moved = self._moved.get(placed.buffer)
        return placed._replace(buffer=moved) if moved else placed


def _result(convolution: Launch) -> Placed:
    y = convolution.operands[_Y]
    assert y
    return y


def _overwrites_input(links: Sequence[Launch]) -> bool:
    """Other tasks read a block's halo, so a chain cannot write where its first layer reads."""
    y = _result(links[-1])
    return any(y.buffer is each.buffer for each in links[0].operands if each)


def _can_move(y: Placed) -> bool:
    """Whether it replaces all of a buffer, so that it may as well have a new one."""
    return y.buffer.base == ARENA and y.nbytes == y.buffer.size
