import pytest

from tenuto import Agent, ConfigError, Context, Workflow, tool
from tenuto.testing import call

pytestmark = pytest.mark.sqlite_only


class Till:
    def __init__(self, coins):
        self.coins = coins

    @tool(approval=lambda coins: coins > 100)
    async def deposit(self, ctx: Context, coins: int) -> int:
        self.coins += coins
        return self.coins

    @tool
    def count(self) -> int:
        return self.coins


async def test_a_method_is_bound_to_its_instance(fake):
    mine, other = Till(10), Till(0)
    agent = Agent("clerk", tools=[mine.deposit, other.count])
    model = fake(agent, call("deposit", coins=500), call("count"), "Done.")

    await (await agent.run("Pay in")).approve()

    assert [result.content for result in model.tool_results] == [510, 0]
    assert list(model.requests[0].tools[0].parameters["properties"]) == ["coins"]
    assert (mine.count(), Till.count(other)) == (510, 0)
    with pytest.raises(ConfigError, match="Take it from an instance"):
        Agent("clerk", tools=[Till.count])


async def test_calls_to_a_method_from_python_are_saved():
    first, second = Till(1), Till(2)

    async def pay_in() -> list[int]:
        return [await till.deposit(coins=n) for till, n in [(first, 5), (second, 6), (first, 500)]]

    run = await (await Workflow("day").step(pay_in).run()).approve()

    assert run.output == [6, 8, 506]


@pytest.mark.parametrize(
    ("notes", "rest"),
    [
        ("Args:\n    tank: Its number.\n", "Warning:\n    Not 9.\n\nExamples:\n    drain(2)"),
        ("Args:\n    tank: Its number.\n", "Never use it on tank 9."),
        ("Parameters\n----------\ntank : int\n    Its number.\n", "Warnings\n--------\nNot 9."),
        (":param tank: Its number.\n:type tank: int\n", ".. warning:: Not 9."),
    ],
)
def test_all_of_a_docstring_reaches_the_model(notes, rest):
    def drain(tank: int) -> None: ...

    drain.__doc__ = f"Empty a tank.\n\n{notes}\n{rest}"
    spec = tool(drain).spec

    assert spec.description == f"Empty a tank.\n\n{rest}"
    assert spec.parameters["properties"]["tank"]["description"] == "Its number."
