// OpenAI's Node client on one backend of a gateway. check_clients.py runs it.
const assert = require("node:assert/strict");
const OpenAI = require("openai");

async function main(url, backend, model) {
  const client = new OpenAI({ baseURL: `${url}/v1`, apiKey: "key", defaultHeaders: { "x-paceline-backend": backend } });
  const chat = { model, messages: [{ role: "user", content: "Hi" }], temperature: 0, max_completion_tokens: 3 };
  const whole = await client.chat.completions.create(chat);
  const gathered = await client.chat.completions.stream(chat).finalChatCompletion();
  assert.equal(gathered.choices.length, 1);
  assert.equal(gathered.choices[0].message.content, whole.choices[0].message.content);

  const two = await client.chat.completions.stream({ ...chat, n: 2, temperature: 0.5 }).finalChatCompletion();
  assert.deepEqual(two.choices.map((choice) => choice.message.role), ["assistant", "assistant"]);

  const batch = await client.completions.create({ model, prompt: ["One", "Two"], max_tokens: 2 });
  assert.deepEqual(batch.choices.map((choice) => choice.index), [0, 1]);
  await assert.rejects(client.completions.create({ model: "nope", prompt: "a" }), OpenAI.NotFoundError);
}

main(...process.argv.slice(2));
