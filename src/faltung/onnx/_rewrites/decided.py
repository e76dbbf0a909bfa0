"""A model in which some If nodes have given way to one of their branches."""

from __future__ import annotations

from collections.abc import Mapping
from copy import deepcopy

from faltung.onnx._model import Model, take_constants
from faltung.onnx._rewrites.editor import Editor, Original, rename


def decided(model: Model, conditions: Mapping[str, bool]) -> Model:
    """`conditions` has the values of those that are known."""

    def inline(editor: Editor, node: Original) -> list[str] | None:
        if node.operator != "If" or node.inputs[0] not in conditions:
            return None
        wanted = "then_branch" if conditions[node.inputs[0]] else "else_branch"
        (branch,) = (deepcopy(each.g) for each in node.proto.attribute if each.name == wanted)
        constants = take_constants(branch, None)
        nodes = [each for each in branch.node if constants.keys().isdisjoint(each.output)]
        # Its names were its own, and another branch may have them too.
        own = *constants, *(name for each in nodes for name in each.output if name)
        names = {name: editor.fresh(name) for name in own}
        rename(nodes, names)
        for each in nodes:
            each.name = ""
        for each in branch.value_info:
            if each.name in names:
                editor.proto.graph.value_info.add(name=names[each.name], type=each.type)
        editor.constants |= {names[name]: array for name, array in constants.items()}
        editor.nodes += nodes
        return [names.get(each.name, each.name) for each in branch.output]

    editor = Editor(model)
    editor.apply(inline)
    return editor.finished()
