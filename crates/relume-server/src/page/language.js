// A language model's tabs: chats, completions and embeddings.

// A browser may open any number of connections, so the key is what lets a turn reuse the earlier ones.
const prompt_cache_key = crypto.getRandomValues(new Uint32Array(4)).join("-");

/** Adds a turn to a tab's output, and returns the parts that grow with its answer. */
function drawTurn({ output }, turn) {
  const parts = {
    text: element("p", { className: "user" }, turn.text),
    reasoning: element("div", { className: "reasoning" }, turn.reasoning),
    answer: element("p", { className: "assistant" }, turn.answer),
    mark: element("div", { className: "mark" }, turn.mark),
  };
  output.append(...Object.values(parts));
  return parts;
}

/** Keeps the end of an output in view while it changes, unless the reader has scrolled away from there. */
function following(output, change) {
  const isAtEnd = output.scrollHeight - output.scrollTop - output.clientHeight < 2;
  change();
  if (isAtEnd) output.scrollTop = output.scrollHeight;
}

/** Streams the answer to `text` into a new turn. If none begins, the text goes back into the box. */
async function generate(tab, text, body, signal) {
  const [temperature, max_tokens] = [settings.temperature.valueAsNumber, settings.tokens.valueAsNumber];
  const [turn, start] = [{ text, reasoning: "", answer: "", mark: "" }, performance.now()];
  const parts = drawTurn(tab, turn);
  tab.turns.push(turn);
  [input.value, parts.answer.ariaBusy, tab.output.scrollTop] = ["", true, tab.output.scrollHeight];
  // What a reload would find.
  turn.mark = "Broken off";
  const add = (part, more) => more && ((turn[part] += more), parts[part].append(more));
  let [reason, tokens] = [];
  try {
    const options = { temperature, max_tokens, prompt_cache_key, stream: true, stream_options: { include_usage: true } };
    for await (const { choices: [choice], usage } of chunksOf(await call(tab.path, { ...body, ...options }, signal))) {
      following(tab.output, () => (add("reasoning", choice?.delta?.reasoning_content), add("answer", choice?.text ?? choice?.delta.content)));
      [reason, tokens] = [choice?.finish_reason ?? reason, usage?.completion_tokens];
      const seconds = (performance.now() - start) / 1000;
      if (usage) tab.status = `${usage.prompt_tokens} tokens in, ${tokens} out, in ${seconds.toFixed(2)} s`;
    }
    const limit = tokens === max_tokens ? "raise “Most tokens” for more" : "the model has no room for more";
    turn.mark = reason === "length" ? `Cut at ${tokens} tokens; ${limit}` : turn.answer ? "" : "The answer is empty";
  } catch (error) {
    if (error.name === "AbortError") turn.mark = "Stopped";
    if (!turn.answer && !turn.reasoning && tab.turns.at(-1) === turn) {
      tab.turns.pop();
      Object.values(parts).forEach((part) => part.remove());
      input.value = [text, input.value].filter(Boolean).join("\n");
    }
    throw error;
  } finally {
    following(tab.output, () => ([parts.mark.textContent, parts.answer.ariaBusy] = [turn.mark, false]));
  }
}

function chat(tab, content, signal) {
  const system = settings.system.value ? [{ role: "system", content: settings.system.value }] : [];
  const earlier = tab.turns.flatMap(({ text, answer }) => [{ role: "user", content: text }, { role: "assistant", content: answer }]);
  return generate(tab, content, { messages: [...system, ...earlier, { role: "user", content }] }, signal);
}

const complete = (tab, prompt, signal) => generate(tab, prompt, { prompt }, signal);

async function embed(tab, text, signal) {
  tab.output.replaceChildren();
  const lines = text.split("\n").filter((line) => line.trim());
  const vectors = (await jsonOf(await call(tab.path, { input: lines }, signal))).data.map((entry) => entry.embedding);
  const cosines = vectors.map((a) => vectors.map((b) => a.reduce((sum, value, index) => sum + value * b[index], 0)));
  tab.output.append(table(lines.map((_, index) => index + 1), lines.map((line, index) => `${index + 1}. ${line}`), cosines));
  tab.status = `cosines of vectors of ${vectors[0].length} numbers`;
}

/** The tabs of a language model, and a few words on it. */
function languageTabs({ generates, chat_template, context }) {
  const both = [
    { name: "Chat", run: chat, path: "v1/chat/completions", hint: "Write a message below.", example: { messages: [{ role: "user", content: "Hello" }] } },
    { name: "Complete", run: complete, path: "v1/completions", hint: "A prompt goes to the model as it stands.", example: { prompt: "Hello" } },
  ];
  const embedding = { name: "Embed", run: embed, path: "v1/embeddings", hint: "Write a text on each line, to see how alike they are.", example: { input: "Hello" } };
  const generating = !generates ? [] : chat_template ? both : both.toReversed();
  return [[...generating, embedding], `a context of ${context.toLocaleString("en")} tokens`];
}
