import asyncio
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import pytest

from cellhost import AsyncCodeMode, CodeMode, InvalidRequest, NotFound, Result, Rule, Tool, current_call, tool
from conftest import Billing


class Shop:
    def __init__(self) -> None:
        self.done: list[Any] = []
        self.tools = [tool(self.stock), tool(self.refund, ask=lambda arguments: arguments["amount"] > 10)]

    def stock(self) -> int:
        self.done.append("stock")
        return 3

    def refund(self, amount: int) -> str:
        self.done.append(amount)
        return current_call().invocation_id


def asked(result: Result) -> tuple[str, dict[Any, str]]:
    assert result.paused, result
    return result.paused.token, {call.input["amount"]: call.id for call in result.paused.calls}


def test_another_host_resumes_with_some_calls_approved_and_nothing_runs_twice() -> None:
    shop = Shop()
    source = """text('before'); store('n', await tools.stock());
        for (const each of await Promise.allSettled([5, 20, 30].map(amount => tools.refund({amount}))))
            text(each.value ?? each.reason.message)"""
    with CodeMode(shop.tools) as code:
        token, ids = asked(code.run(source))
    assert (shop.done, sorted(ids)) == (["stock", 5], [20, 30])

    async def later() -> None:
        async with AsyncCodeMode(shop.tools) as code:
            lines = (await code.resume(f"\ufeff{token}\r\n", approve=[ids[30]], reason="too much")).text.splitlines()
            declined = "the tool was not called, because the approval was declined: too much"
            assert (lines[0], lines[2:], code.store) == ("before", [declined, ids[30]], {"n": 3})

    asyncio.run(later())
    assert shop.done == ["stock", 5, 30]


def test_the_first_answer_stands_and_a_repeat_gets_where_the_script_is(tmp_path: Path) -> None:
    shop, ledger = Shop(), tmp_path / "ledger.db"
    source = "for (const amount of [20, 30]) text(await tools.refund({amount}).then(() => 'paid', e => e.delivery))"
    with CodeMode(shop.tools, ledger=ledger) as one, CodeMode(shop.tools, ledger=ledger) as other:
        first, ids = asked(one.run(source))
        second, later_ids = asked(one.resume(first))
        stale = other.resume(first, approve=[ids[20]])
        assert (stale.text, asked(stale)[1], shop.done) == ("not_sent", later_ids, [])

        with ThreadPoolExecutor() as threads:
            clicks = [threads.submit(code.resume, second, [later_ids[30]]) for code in (one, other, one)]
        assert ({click.result().text for click in clicks}, shop.done) == ({"not_sent\npaid"}, [30])
    with CodeMode(shop.tools) as stranger, pytest.raises(NotFound, match="another ledger"):
        stranger.resume(second)


def test_a_token_of_an_earlier_release_is_resumed_once(tmp_path: Path) -> None:
    fixture, paid = json.loads(Path(os.environ["PROJECT"], "package-token-v1.json").read_text()), []

    def refund(amount: int) -> str:
        paid.append(amount)
        return f"refunded {amount}"

    with CodeMode([tool(refund, ask=True)], ledger=tmp_path / "ledger.db") as code:
        texts = [code.resume(fixture["token"], approve=[fixture["invocation_id"]]).text for _ in range(2)]
    assert (texts, paid) == ([fixture["text"]] * 2, [80])


def test_a_declined_call_is_not_listed_as_made() -> None:
    with CodeMode(Shop().tools) as code:
        token, _ = asked(code.run("await tools.stock(); await tools.refund({amount: 20})"))
        failure = str(code.resume(token))
    assert "- tools.stock(" in failure and "- tools.refund(" not in failure


def test_a_timer_neither_delays_the_pause_nor_fires_during_it() -> None:
    shop = Shop()
    with CodeMode(shop.tools) as code:
        source = "await Promise.race([tools.refund({amount: 20}), new Promise(done => setTimeout(done, 2e5, 'late'))])"
        token, ids = asked(code.run(source))
        assert code.resume(token, approve=[ids[20]]).text == ids[20]


@pytest.mark.parametrize("seed", range(3))
def test_whatever_the_timing_each_call_runs_once_and_only_if_approved(seed: int) -> None:
    chance, done, approved = random.Random(seed), list[int](), set[int]()

    async def step(value: dict[str, int]) -> None:
        done.append(value["n"])
        await asyncio.sleep(value["n"] % 7 / 200)

    source = """await Promise.all([0, 1, 2, 3].map(async lane => { for (let n = lane * 10; n < lane * 10 + 10; n++) {
        await new Promise(done => setTimeout(done, n * 13 % 40)); await tools.step({n}).catch(() => {}) } }))"""
    with CodeMode([Tool("step", step, ask=lambda value: value["n"] % 3 == 0)]) as code:
        result = code.run(source, on_output=print if seed else None)
        while result.paused:
            chosen = [call for call in result.paused.calls if chance.random() < 0.5]
            approved |= {call.input["n"] for call in chosen}
            result = code.resume(result.paused.token, [call.id for call in chosen])
    assert not result.error
    assert sorted(done) == [n for n in range(40) if n % 3 or n in approved]


def test_rules_decide_about_mcp_tools(billing: Billing) -> None:
    rules: list[Rule] = [
        {"tools": "billing/refund", "when": 'input.amount > 99 || "é\\"" == ""', "then": "deny"},
        {"tools": "writes", "then": "ask"},
    ]
    with CodeMode(mcp_servers=billing.servers, rules=rules) as code:
        assert "billing__refund" in code.description
        assert code.run("await tools.billing__refund({amount: 100})").error
        result = code.run(
            "await tools.billing__balance({}); content((await tools.billing__refund({amount: 7})).content)"
        )
        token, ids = asked(result)
        assert [call.name for call in result.calls] == ["billing/balance", "billing/refund"]
    with CodeMode(mcp_servers=billing.servers, rules=rules) as code:
        assert "not approved" in str(code.resume(token))
        assert billing.calls() == ["balance {}"]
        assert "not approved" in str(code.resume(token, approve=[ids[7]]))
        token, ids = asked(code.run("content((await tools.billing__refund({amount: 7})).content)"))
        assert code.resume(token, approve=[ids[7]]).text == "refund done"
    assert billing.calls() == ["balance {}", 'refund {"amount": 7}']


def test_a_bad_token_or_id_is_refused_before_anything_runs() -> None:
    shop = Shop()
    with CodeMode(shop.tools) as code:
        token, ids = asked(code.run("await tools.refund({amount: 20})"))
        for bad in ("nonsense", token[:-12]):
            with pytest.raises(InvalidRequest) as caught:
                code.resume(bad, approve=[ids[20]])
            assert caught.value.reason == "BAD_CONTINUATION"
        with pytest.raises(TypeError, match="list of the ids"):
            code.resume(token, approve=ids[20])
    assert shop.done == []
