"""Both clients against the real gRPC server, with a scripted backend."""

import asyncio
import dataclasses

import pytest
import trustme

import crossfeed
from crossfeed.core.errors import ErrorCode, RequestError
from tests.support.scripted import (
    EOS,
    HANG,
    ScriptedBackend,
    ids,
    reference_tokenizer,
    serving,
    wait_for,
)

HELLO = [{"role": "user", "content": "Hi"}]
API_KEY, ADMIN_KEY = "an-api-key-for-the-test", "an-admin-key-for-the-test"


@pytest.fixture
def client(connect, front, backend):
    return connect(front.address)


def test_generate_gives_the_whole_answer(client):
    answer = client.generate("Count:", seed=7, logprobs=1, temperature=None)
    assert (answer.text, answer.token_ids) == (" one two three", [*ids(" one two three"), EOS])
    one = crossfeed.Logprob(answer.token_ids[0], " one", -0.5)
    assert (len(answer.logprobs), answer.logprobs[0]) == (4, crossfeed.TokenLogprobs(one, [one]))
    summary = answer.summary
    assert (summary.finish_reason, summary.seed, summary.usage) == ("stop", 7, crossfeed.Usage(2, 4, 1))
    assert (summary.route.decode_replica, summary.route.kv_transfer_bytes) == ("decode-0/1", 2_500_000)
    with pytest.raises(dataclasses.FrozenInstanceError):
        answer.text = ""


def test_several_choices_and_the_prompt_s_logprobs(client):
    answer = client.generate("Count to three:", n=2, seed=7, prompt_logprobs=0, request_id="mine")
    assert [(choice.text, choice.summary.seed) for choice in answer.choices] == [
        (" one two three", 7 + i) for i in (0, 1)
    ]
    assert [entry.chosen.token_id for entry in answer.prompt_logprobs] == ids("Count to three:")[1:]
    assert answer.summary.request_id == "mine"


def test_chat_goes_through_the_template_that_tokenize_shows(client, backend):
    assert client.chat(HELLO, max_tokens=1).summary.finish_reason == "length"
    assert client.tokenize_chat(HELLO) == list(backend.opened[0].prompt)
    assert reference_tokenizer().decode(client.tokenize_chat(HELLO)).endswith("user\nHi\nassistant\n")
    assert client.tokenize("Count:") == ids("Count:")


def test_the_served_models_are_listed_and_another_is_refused(connect, client, front):
    assert client.models() == [crossfeed.Model(name, 256, 49152) for name in ("smol", "alias")]
    with pytest.raises(crossfeed.NotFoundError):
        connect(front.address, model="other").generate("x")


def test_a_stream_broken_after_any_token_joins_to_the_same_answer(connect, client, front, backend):
    """At some of the breaks half a character, or half a stop string, is held back."""
    text = " नमस्ते 你好 🙂 one two one three"
    backend.say(text)
    expected, whole = client.generate("x", stop=" one three"), backend.script
    assert expected.text == text.removesuffix(" one three")
    broken = ScriptedBackend()
    with serving(broken) as (address, _):
        for count in range(len(expected.token_ids)):
            broken.script = [*whole[:count], RequestError("gone", ErrorCode.UNAVAILABLE)]
            answer = connect([address, front.address], retries=0).generate("x", stop=" one three")
            assert (answer.text, answer.token_ids) == (expected.text, expected.token_ids)
            assert (answer.summary.usage, len(backend.opened[-1].output_ids)) == (
                expected.summary.usage,
                count,
            )


def test_a_timeout_cancels_the_work(client, backend):
    backend.script = [[5], HANG]
    with pytest.raises(crossfeed.DeadlineExceededError):
        client.generate("x", timeout=0.1)
    wait_for(lambda: backend.active == 0)


def test_closing_or_dropping_a_stream_cancels_the_work(front, backend):
    backend.script = [[5], HANG]
    with crossfeed.Client(front.address) as client:
        with client.stream("x") as stream:
            next(stream)
            assert backend.active == 1
        wait_for(lambda: backend.active == 0)
        assert list(stream) == []
        next(client.stream("x"))
        wait_for(lambda: backend.active == 0)


def test_closing_dropping_or_cancelling_an_async_stream_cancels_the_work(front, backend):
    backend.script = [[5], HANG]

    async def until_active(count):
        await asyncio.to_thread(wait_for, lambda: backend.active == count)

    async def scenario():
        async with crossfeed.AsyncClient(front.address) as client:
            async with client.stream("x") as stream:
                await anext(stream)
            await until_active(0)
            assert [chunk async for chunk in stream] == []

            await anext(client.stream("x"))
            await until_active(0)

            for count, work in (
                (1, client.generate("x")),
                (2, client.generate_batch(["x", "y", "z"], concurrency=2)),
            ):
                task = asyncio.create_task(work)
                await until_active(count)
                task.cancel()
                await until_active(0)
                assert task.cancelled()

    asyncio.run(scenario())


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A server that demands keys and mutual TLS."""
    folder, authority = tmp_path_factory.mktemp("secrets"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca")
    trustme.CA().cert_pem.write_to_path(folder / "other-ca")
    for name in ("router", "client"):
        issued = authority.issue_cert(f"{name}.test")
        issued.cert_chain_pems[0].write_to_path(folder / f"{name}.crt")
        issued.private_key_pem.write_to_path(folder / f"{name}.key")
    (folder / "api").write_text(f"# the team's\n{API_KEY}\n")
    (folder / "admin").write_text(ADMIN_KEY)
    files = {"tls_cert": "router.crt", "tls_key": "router.key", "tls_client_ca": "ca"}
    files |= {"api_key_file": "api", "admin_key_file": "admin"}
    with serving(ScriptedBackend(), **{flag: folder / name for flag, name in files.items()}) as (
        address,
        url,
    ):
        tls = crossfeed.Tls(
            ca=folder / "ca", cert=folder / "client.crt", key=folder / "client.key", server_name="router.test"
        )
        yield address, url, tls


def test_keys(connect, guarded):
    address, _, tls = guarded
    both = connect(address, tls=tls, api_key=API_KEY, admin_key=ADMIN_KEY)
    assert both.wait_until_ready(60).ready and both.generate("x").text == " one two three"
    assert connect(address, tls=tls, api_key=API_KEY).status().ready
    with pytest.raises(crossfeed.AuthenticationError):
        connect(address, tls=tls).wait_until_ready()
    with pytest.raises(crossfeed.PermissionDeniedError):
        connect(address, tls=tls, api_key=API_KEY).scale(decode=2)
    with pytest.raises(crossfeed.PermissionDeniedError):
        connect(address, tls=tls, admin_key=ADMIN_KEY).generate("x")


def test_each_side_checks_the_other_s_certificate(connect, guarded):
    address, _, tls = guarded
    changes = (
        {"ca": tls.ca.with_name("other-ca")},
        {"cert": None, "key": None},
        {"server_name": "other.test"},
    )
    for wrong in (False, True, *(dataclasses.replace(tls, **change) for change in changes)):
        with pytest.raises(crossfeed.UnavailableError):
            connect(address, tls=wrong, api_key=API_KEY, retries=0).status()


def test_the_commands_take_keys_and_certificates(cli, guarded, closed_address):
    address, url, tls = guarded
    flags = [f"--tls-{name.replace('_', '-')}={value}" for name, value in vars(tls).items()]
    flags.append(f"--api-key-file={tls.ca.with_name('api')}")
    assert cli("generate", "x", "--address", closed_address, "--address", address, *flags)[:2] == (
        0,
        " one two three\n",
    )
    code, out, err = cli(
        "bench", f"--url={url}", "--requests=1", "--prompt-tokens=9", "--output-tokens=3", *flags
    )
    assert code == 0 and "1 requests succeeded" in out, err


def test_calls_that_start_together_leave_in_waves_that_double(front, backend):
    turn, read_at = 0, []

    def prompt():
        read_at.append(turn)
        yield 1000

    async def burst():
        nonlocal turn
        async with crossfeed.AsyncClient(front.address) as client:
            answers = asyncio.gather(*(client.generate(prompt()) for _ in range(15)))
            while len(read_at) < 15:
                turn += 1
                await asyncio.sleep(0)
            return await answers

    assert {answer.text for answer in asyncio.run(burst())} == {" one two three"}
    assert [read_at.count(at) for at in sorted(set(read_at))] == [1, 2, 4, 8]
