import json

import httpx2
from pydantic_ai import Agent, BinaryContent
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from tests.harness import event_loop
from wakeline.worker.turns.model_patches import patch_model


async def capture_request_bodies(prepare_model):
    sent = []

    def respond(request):
        sent.append(json.loads(request.content))
        call = {"id": "1", "type": "function", "function": {"name": "tag", "arguments": "{}"}}
        message = {"tool_calls": [call]} if len(sent) < 3 else {"content": "Done."}
        choice = {"index": 0, "finish_reason": "stop", "message": {"role": "assistant", **message}}
        metadata = {"id": "1", "object": "chat.completion", "created": 1, "model": "m"}
        return httpx2.Response(200, json=metadata | {"choices": [choice]})

    http = httpx2.AsyncClient(transport=httpx2.MockTransport(respond))
    model = OpenAIChatModel("m", provider=OpenAIProvider(api_key="-", http_client=http))
    prepare_model(model)
    agent = Agent(model, instructions="Be brief.", model_settings={"extra_body": {"top_k": 1}})

    async def mutate_schema(ctx, definition):
        definition.parameters_json_schema["properties"]["label"]["description"] = f"{len(sent)}"
        return definition

    @agent.tool_plain(prepare=mutate_schema)
    def tag(label: str | None = None) -> dict[str, str]:
        return {"tagged": "é"}

    await agent.run(["Hello", BinaryContent(b"\x89PNG", media_type="image/png")])
    await Agent(model).run("And with no tools")
    return sent


def test_patched_model_sends_the_same_requests():
    plain = event_loop.run_coroutine(capture_request_bodies(lambda model: None))
    assert len({json.dumps(body.get("tools")) for body in plain}) == 4
    assert event_loop.run_coroutine(capture_request_bodies(patch_model)) == plain
