"""What other parsers find in a source file: tree-sitter, or Universal Ctags where C's macros defeat that."""

from __future__ import annotations

import json
import re
import subprocess
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

from tree_sitter import Language, Node, Parser


class Truth(NamedTuple):
    name: str
    line: int  # Of the name.
    last: int | None
    required: bool = True  # Otherwise it is a definition, but no function, method or type: a module or a macro.


class Grammar(NamedTuple):
    module: str
    required: str  # Types of node.
    optional: str = ""
    entry: str = "language"


SCRIPT_NODES = (
    "function_declaration generator_function_declaration function_signature method_definition method_signature "
    "abstract_method_signature class_declaration abstract_class_declaration interface_declaration enum_declaration "
    "type_alias_declaration"
)
SCRIPT_OPTIONAL = "internal_module module variable_declarator function_expression generator_function"
SCRIPT_FUNCTIONS = ("arrow_function", "function_expression", "generator_function", "class")
# Nodes that give a function its name, with the fields of the name and of the value.
SCRIPT_BINDINGS = {
    "variable_declarator": ("name", "value"),
    "public_field_definition": ("name", "value"),
    "field_definition": ("property", "value"),
    "pair": ("key", "value"),
    "assignment_expression": ("left", "right"),
}
JAVA_NODES = (
    "class_declaration interface_declaration enum_declaration record_declaration method_declaration "
    "constructor_declaration "
)
GRAMMARS = {
    ".py": Grammar("python", "function_definition class_definition"),
    ".js": Grammar("javascript", SCRIPT_NODES, SCRIPT_OPTIONAL),
    ".ts": Grammar("typescript", SCRIPT_NODES, SCRIPT_OPTIONAL, "language_typescript"),
    ".tsx": Grammar("typescript", SCRIPT_NODES, SCRIPT_OPTIONAL, "language_tsx"),
    ".go": Grammar("go", "function_declaration method_declaration method_elem type_spec type_alias"),
    ".rs": Grammar(
        "rust",
        "function_item function_signature_item struct_item enum_item union_item trait_item type_item associated_type",
        "impl_item mod_item macro_definition",
    ),
    ".java": Grammar(
        "java",
        JAVA_NODES + "annotation_type_declaration annotation_type_element_declaration compact_constructor_declaration",
    ),
    ".kt": Grammar(
        "kotlin",
        "function_declaration class_declaration object_declaration type_alias",
        "companion_object secondary_constructor",
    ),
    ".cs": Grammar(
        "c_sharp",
        JAVA_NODES + "struct_declaration delegate_declaration destructor_declaration local_function_statement",
        "namespace_declaration property_declaration operator_declaration conversion_operator_declaration "
        "indexer_declaration",
    ),
    ".rb": Grammar("ruby", "method singleton_method class module"),
}
CTAGS_REQUIRED = ("function", "prototype", "struct", "union", "enum", "class", "typedef")
CTAGS_OPTIONAL = ("macro", "namespace")


@cache
def parser_for(grammar: Grammar) -> Parser:
    return Parser(Language(getattr(import_module(f"tree_sitter_{grammar.module}"), grammar.entry)()))


def last_word(name: str) -> str:
    """Names are compared without what qualifies them, and all operators are one."""
    if re.search(r"\boperator\b", name):
        return "operator"
    return (re.findall(r"[\w$]+", name.rpartition(".")[2] or name) or [name.rpartition(".")[2]])[-1]


def last_line(node: Node) -> int:
    """A grammar may count the comments after a block as its own."""
    while children := [child for child in node.children if child.type != "comment"]:
        node = children[-1]
    return node.end_point.row + 1


def truth_of(node: Node, grammar: Grammar) -> Truth | None:
    name, required = node.child_by_field_name("name"), node.type in grammar.required.split()
    if grammar.required == SCRIPT_NODES and node.type in SCRIPT_BINDINGS:
        name, value = map(node.child_by_field_name, SCRIPT_BINDINGS[node.type])
        required = bool(value and value.type in SCRIPT_FUNCTIONS)
    if node.type == "type_alias" and grammar.module == "kotlin":
        name = node.child_by_field_name("type")
    if not node.is_named or not (required or node.type in grammar.optional.split()):
        return None
    word = last_word(name.text.decode()) if name else ""
    return Truth(word, (name or node).start_point.row + 1, last_line(node), required)


def from_tree_sitter(data: bytes, ending: str) -> tuple[list[Truth], list[range]] | None:
    """The definitions, and the lines of Rust's macros, into which it cannot see. None if it cannot parse the file."""
    grammar = GRAMMARS[ending]
    tree = parser_for(grammar).parse(data)
    if tree.root_node.has_error:
        return None
    truths, unseen, pending = [], [], [tree.root_node]
    while pending:
        node = pending.pop()
        if node.type == "token_tree":
            unseen.append(range(node.start_point.row + 2, node.end_point.row + 1))
            continue
        pending += node.children
        if truth := truth_of(node, grammar):
            truths.append(truth)
    return truths, unseen


def from_ctags(program: Path, path: Path, language: str) -> Iterator[Truth]:
    options = ["--options=NONE", "--quiet", "--output-format=json", "--fields=+ne", "--if0=yes", "--sort=no"]
    options += [f"--language-force={language}", f"--kinds-{language}=+p", "--extras=-{anonymous}"]
    options += ["-D", "GIT_EXTERN(type)=type", "-D", "GIT_INLINE(type)=type"]  # Or it takes these for the functions.
    for line in subprocess.run(
        [program, *options, "-o", "-", path], capture_output=True, check=True
    ).stdout.splitlines():
        tag = json.loads(line)
        if tag.get("kind") in CTAGS_REQUIRED + CTAGS_OPTIONAL and "__anon" not in tag["name"]:
            is_macro_call = tag["kind"] in ("function", "prototype") and re.fullmatch(r"[A-Z_\d]{4,}", tag["name"])
            name = "" if is_macro_call else last_word(tag["name"])  # TEST(Suite, Case) may go by any name.
            yield Truth(name, tag["line"], tag.get("end"), tag["kind"] in CTAGS_REQUIRED and not is_macro_call)
