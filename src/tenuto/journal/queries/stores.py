"""Finding the nodes that give a conversation's store."""

from sqlalchemy import Connection, bindparam, exists, select

from tenuto.journal.db.tables import nodes as nodes_table
from tenuto.journal.db.tables import runs
from tenuto.journal.runs import nodes
from tenuto.nodes import Tree, kinds

_root = nodes_table.alias("root")
_PREVIOUS = (
    select(runs.c.id)
    .where(runs.c.conversation == bindparam("conversation"), runs.c.turn < bindparam("turn"))
    .where(runs.c.kind != kinds.IMPORT)
    .where(exists().where(_root.c.run_id == runs.c.id, _root.c.path == ""))
    .order_by(runs.c.turn.desc())
    .limit(1)
)
_ROOT = nodes.SELECT.where(
    nodes_table.c.run_id == _PREVIOUS.scalar_subquery(), nodes_table.c.path == ""
)


def previous_message(conn: Connection, conversation: str, turn: int) -> Tree:
    """The nodes of the last message before this turn that began, without their content.

    A root that has ended sums up the rest, so it comes alone.
    """
    query = _ROOT.params(conversation=conversation, turn=turn)
    tree = Tree(nodes.read(conn, query, content=False))
    if (root := tree.get("")) and not root.is_settled:
        return Tree(nodes.load(conn, nodes_table.c.run_id == root.run_id, content=False))
    return tree
