"""Tells the API reference that `from ... import name as name` makes a name public."""

import ast

import griffe


class RedundantAliases(griffe.Extension):
    def on_alias_instance(self, *, node, alias, **_):
        if isinstance(node, ast.ImportFrom) and any(
            imported.name == imported.asname == alias.name for imported in node.names
        ):
            alias.public = True
