// Requests to the server. Each way in which one can fail becomes a sentence.

const UNREACHABLE = "The server cannot be reached. Check that it is running, and try again.";
const BROKEN = "The connection broke before the answer ended.";
const FOREIGN = "Something other than relume answered, such as a proxy's login page. Reload this page.";

/** It is never stored, so a reload asks for it again. */
let apiKey = "";

/** Turns the browser's own error into `sentence`, unless the request was stopped. */
const failing = (sentence) => (error) => {
  throw error.name === "AbortError" ? error : new Error(sentence);
};

async function call(path, body, signal) {
  // A header holds bytes, and the server reads them as UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(apiKey));
  const headers = key ? { Authorization: `Bearer ${key}` } : {};
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal };
  const response = await fetch(path, request).catch(failing(UNREACHABLE));
  const { ok, status, statusText } = response;
  if (ok) return response;
  const said = await response.json().catch(() => null);
  const own = said?.detail ?? said?.error?.message;
  if (typeof own === "string") throw Object.assign(new Error(own), { status });
  const code = `${status} ${statusText}`.trim();
  throw new Error(`A proxy in front of the server answered ${code}. Check that the server is running, and try again.`);
}

function expectType(response, type) {
  if (!response.headers.get("content-type")?.startsWith(type)) throw new Error(FOREIGN);
  return response;
}

const jsonOf = (response) => expectType(response, "application/json").json().catch(failing(BROKEN));

/** The chunks of a stream, which is whole only if it ends with `[DONE]`. */
async function* chunksOf(response) {
  const reader = expectType(response, "text/event-stream").body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read().catch(failing(BROKEN))).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    for (const data of lines.filter((line) => line.startsWith("data:")).map((line) => line.slice(5).trim())) {
      if (data === "[DONE]") return;
      const chunk = JSON.parse(data);
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
  throw new Error(BROKEN);
}
