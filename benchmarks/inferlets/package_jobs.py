"""A small job for each of six packages."""

# /// script
# [tool.tartlet]
# dependencies = ["sympy", "networkx", "jinja2", "lark", "pyparsing", "more-itertools"]
# ///


def with_sympy():
    import sympy

    x = sympy.Symbol("x")
    return [str(root) for root in sympy.solve(x**2 - 2, x)], str(sympy.diff(sympy.sin(x) * x))


def with_networkx():
    import networkx

    graph = networkx.Graph([(1, 2), (2, 3), (3, 4), (1, 5), (5, 4)])
    return networkx.shortest_path(graph, 1, 4)


def with_jinja2():
    import jinja2

    template = "{% for word in words %}{{ word | upper | e }};{% endfor %}"
    return jinja2.Environment().from_string(template).render(words=["a", "<b>"])


def with_lark():
    import lark

    grammar = 'start: NUMBER ("+" NUMBER)*\n%import common.NUMBER\n%ignore " "'
    return sum(map(int, lark.Lark(grammar, parser="lalr").parse("1 + 20 + 300").children))


def with_pyparsing():
    import pyparsing

    pair = pyparsing.Word(pyparsing.alphas) + "=" + pyparsing.common.integer
    return pair.parse_string("answer = 42").as_list()


def with_more_itertools():
    import more_itertools

    return list(more_itertools.chunked(range(7), 3))


async def main(package: str):
    return globals()[f"with_{package.replace('-', '_')}"]()
