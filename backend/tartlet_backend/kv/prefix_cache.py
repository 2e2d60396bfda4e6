"""A tree of full pages by their tokens, so that a prefix is computed once for everyone.

It is a radix tree whose digit is a page, and whose nodes are the pages themselves. Two prompts can
part after any page without a node being split, and each operation costs one lookup for each page.
Pages enter before they are computed: prompts that arrive together then share the work as forks do.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable

from tartlet_backend.kv.page import NOWHERE, Page
from tartlet_backend.protocol.layout import PAGE_SIZE


class PrefixCache:
    """Holds a reference to each page in the tree. A page that nothing else holds is *idle*."""

    def __init__(self, limit: int, release: Callable[[Page], None]) -> None:
        self.limit = limit
        self._release = release
        self.roots: dict[Hashable, Page] = {}  # By all that the KV depends on, besides the tokens.
        self._scopes: dict[Page, Hashable] = {}
        # Oldest first. A sequence lets go of its last page first, so leaves precede their parents.
        self.idle: OrderedDict[Page, None] = OrderedDict()

    def root(self, scope: Hashable) -> Page:
        if scope not in self.roots:
            self.roots[scope] = root = Page()
            self._scopes[root] = scope
        return self.roots[scope]

    def match(self, parent: Page, page: Page, hooks: tuple[Hashable, ...] = ()) -> Page:
        """The child of `parent` with its tokens and these hooks. If none, this page becomes it."""
        if parent.children is None:
            parent.children = {}
        key = *page.tokens, *hooks
        node = parent.children.setdefault(key, page)
        if node.parent is None:
            node.key = key
            node.parent = parent
            node.references += 1
        return node

    def hold(self, page: Page) -> None:
        page.references += 1
        self._end_rest(page)

    def rest(self, page: Page) -> None:
        """For a page whose last user has let go."""
        if page.computed < PAGE_SIZE or page.block == NOWHERE:
            return self.remove(page)
        self.idle[page] = None
        page.owner.cached += 1
        if len(self.idle) > self.limit:
            self.evict()

    def evict(self) -> bool:
        if not self.idle:
            return False
        self.remove(next(iter(self.idle)))
        return True

    def clear(self) -> None:
        for root in list(self.roots.values()):
            for page in list((root.children or {}).values()):
                self.remove(page)

    def remove(self, page: Page) -> None:
        """Takes a page out of the tree, with all below it. Their users keep them."""
        assert page.parent and page.parent.children
        del page.parent.children[page.key]
        if not page.parent.children and page.parent in self._scopes:
            del self.roots[self._scopes.pop(page.parent)]
        removed = [page]
        for node in removed:
            removed += (node.children or {}).values()
            node.parent = node.children = None
            self._end_rest(node)
        for node in removed:
            self._release(node)

    def _end_rest(self, page: Page) -> None:
        if page in self.idle:
            del self.idle[page]
            page.owner.cached -= 1
