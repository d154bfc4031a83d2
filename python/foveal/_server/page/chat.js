// The conversation and the settings last as long as the tab, through reloads.

const byId = (id) => document.getElementById(id);
const copyOf = (id) => byId(id).content.firstElementChild.cloneNode(true);
const recall = (name, otherwise) => JSON.parse(sessionStorage.getItem(name)) ?? otherwise;
const remember = (name, value) => sessionStorage.setItem(name, JSON.stringify(value));
const settings = () => Object.fromEntries(new FormData(byId("settings")));

const messages = recall("messages", []); // {role, content, images, reasoning, facts}
let running = null; // {controller, done} of the reply under way

// The server

async function call(route, body, signal) {
  const { key } = settings();
  const response = await fetch(route, {
    method: body ? "POST" : "GET",
    headers: key ? { Authorization: `Bearer ${key}` } : {},
    body: body && JSON.stringify(body),
    signal,
  });
  if (response.ok) return response;
  if (response.status === 401 && !byId("dialog").open) {
    byId("dialog").showModal();
    byId("settings").elements.key.focus();
  }
  const refusal = await response.json().catch(() => null);
  throw new Error(refusal?.error?.message ?? `The server answered ${response.status}.`);
}

async function* chunksOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = ""; ; ) {
    const { value, done } = await reader.read();
    if (done) throw new Error("The connection closed before the reply ended.");
    const lines = (rest + value).split("\n");
    rest = lines.pop();
    for (const line of lines.filter((each) => each.startsWith("data: "))) {
      if (line === "data: [DONE]") return;
      const chunk = JSON.parse(line.slice("data: ".length));
      if (chunk.error) throw new Error(chunk.error.message);
      yield chunk;
    }
  }
}

function partsOf({ content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text: content }] : content;
}

function requestFor(history) {
  const { system, key, ...sampling } = settings();
  const given = Object.entries(sampling).filter(([, value]) => value !== "");
  return {
    ...Object.fromEntries(given.map(([name, value]) => [name, Number(value)])),
    model: byId("model").value,
    messages: [
      ...(system ? [{ role: "system", content: system }] : []),
      ...history.map((message) => ({ role: message.role, content: partsOf(message) })),
    ],
    stream: true,
    stream_options: { include_usage: true },
  };
}

// Showing messages

function report(error) {
  byId("error").textContent = error?.message ?? "";
}

/** Follows the end of the conversation, unless the reader has scrolled away from it. */
function following(change) {
  const scroller = byId("scroller");
  const isAtEnd = scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight < 48;
  change();
  if (isAtEnd) scroller.scrollTop = scroller.scrollHeight;
}

function showHtml(element, html) {
  element.innerHTML = html; // from the server's renderer, which escapes any HTML in the text
  for (const link of element.querySelectorAll("a")) link.target = "_blank";
  if (!navigator.clipboard) return; // which plain HTTP has only on loopback
  for (const code of element.querySelectorAll("pre code")) {
    const button = Object.assign(document.createElement("button"), { textContent: "Copy" });
    button.onclick = async () => {
      await navigator.clipboard.writeText(code.textContent);
      button.textContent = "Copied";
    };
    code.after(button);
  }
}

/** Gives a function that brings `element` up to date, with one request at a time. */
function markdownView(element, message) {
  let shown = "";
  let isBusy = false;
  return async () => {
    if (isBusy) return;
    isBusy = true;
    while (shown !== message.content) {
      const text = (shown = message.content);
      const began = performance.now();
      const rendered = await call("page/markdown", { text })
        .then((response) => response.json())
        .catch(() => null);
      following(() => {
        element.classList.toggle("plain", !rendered);
        if (rendered) showHtml(element, rendered.html);
        else element.textContent = text;
      });
      // Rendering takes the engine's processor, so the longer the text, the less often.
      const pause = Math.min(Math.max(60, 8 * (performance.now() - began)), 1000);
      await new Promise((resolve) => setTimeout(resolve, pause));
    }
    isBusy = false;
  };
}

const pictureOf = (src, alt) => Object.assign(new Image(), { src, alt });

/** Adds a message to the page, and gives a function that shows what has changed in it. */
function show(message, index) {
  const item = copyOf(message.role);
  const text = item.querySelector(".text");
  byId("messages").append(item);
  byId("scroller").scrollTop = byId("scroller").scrollHeight;
  if (message.role === "user") {
    following(() => (text.textContent = message.content));
    item.querySelector(".images").append(...(message.images ?? []).map((url) => pictureOf(url, "Image")));
    item.querySelector(".edit").onclick = () => edit(item, index);
    return null;
  }
  item.querySelector(".regenerate").onclick = () => converse(index);
  const updateText = markdownView(text, message);
  const update = () =>
    following(() => {
      item.querySelector("details").hidden = !message.reasoning;
      item.querySelector(".reasoning").textContent = message.reasoning;
      item.querySelector(".facts").textContent = message.facts;
      item.ariaBusy = !message.facts;
      updateText();
    });
  update();
  return update;
}

// Changing the conversation

function add(message) {
  return show(message, messages.push(message) - 1);
}

async function cutTo(length) {
  while (running) {
    running.controller.abort();
    await running.done;
  }
  messages.splice(length);
  for (const item of [...byId("messages").children].slice(length)) item.remove();
  report(null);
}

/** Keeps the first `length` messages, adds the user's `question` if any, and gets a reply. */
async function converse(length, question) {
  await cutTo(length);
  if (question) add({ role: "user", ...question });
  const controller = new AbortController();
  running = { controller, done: reply(controller.signal).finally(() => setRunning(null)) };
  setRunning(running);
}

function setRunning(value) {
  running = value;
  byId("send").hidden = Boolean(value);
  byId("stop").hidden = !value;
  if (document.activeElement === document.body) byId("input").focus();
}

async function reply(signal) {
  const request = requestFor(messages);
  const message = { role: "assistant", content: "", reasoning: "", facts: "" };
  const update = add(message);
  let first = null;
  let isCut = false;
  try {
    for await (const chunk of chunksOf(await call("v1/chat/completions", request, signal))) {
      const { delta = {}, finish_reason: reason } = chunk.choices[0] ?? {};
      message.content += delta.content ?? "";
      message.reasoning += delta.reasoning_content ?? "";
      if (message.content || message.reasoning) first ??= performance.now();
      isCut ||= reason === "length";
      if (chunk.usage) message.facts = factsOf(chunk.usage, first, isCut);
      update();
    }
  } catch (error) {
    message.facts = signal.aborted ? "Stopped" : "Failed";
    if (!signal.aborted) report(error);
    update();
  }
  try {
    remember("messages", messages);
  } catch {
    // A tab has room for only a few photos, so a reload keeps just the text.
    remember("messages", messages.map(({ images, ...rest }) => rest));
  }
}

function factsOf(usage, first, isCut) {
  const tokens = usage.completion_tokens;
  const rate = (1000 * (tokens - 1)) / (performance.now() - first);
  return [
    `${tokens} tokens${isCut ? ", cut at the limit" : ""}`,
    ...(first && tokens > 1 && isFinite(rate) ? [`${rate.toFixed(1)} tokens/s`] : []),
    `${usage.prompt_tokens_details.cached_tokens} of ${usage.prompt_tokens} prompt tokens cached`,
  ].join(" · ");
}

/** Enter sends and Shift-Enter begins a line. A touch screen has no Shift, so there it is a button. */
function sendOnEnter(textarea) {
  textarea.addEventListener("keydown", (event) => {
    const isTouch = matchMedia("(pointer: coarse)").matches;
    if (event.key !== "Enter" || event.shiftKey || event.isComposing || isTouch) return;
    event.preventDefault();
    textarea.form.requestSubmit();
  });
}

function edit(item, index) {
  const parts = [...item.children];
  const editor = copyOf("editor");
  const textarea = editor.querySelector("textarea");
  textarea.value = messages[index].content;
  sendOnEnter(textarea);
  editor.onreset = () => {
    item.replaceChildren(...parts);
    item.querySelector(".edit").focus();
  };
  editor.onkeydown = (event) => event.key === "Escape" && editor.reset();
  editor.onsubmit = (event) => {
    event.preventDefault();
    const { images } = messages[index];
    if (textarea.value.trim() || images?.length) converse(index, { content: textarea.value, images });
  };
  item.replaceChildren(editor);
  textarea.focus();
}

/** Shows the images among `files` above the input, until they are sent or clicked. */
function attach(files, event) {
  for (const file of [...files].filter(({ type }) => type.startsWith("image/"))) {
    event?.preventDefault();
    const button = Object.assign(document.createElement("button"), { type: "button", hidden: true });
    button.onclick = () => button.remove();
    byId("attached").append(button);
    const reader = new FileReader();
    reader.onload = () => {
      button.append(pictureOf(reader.result, "Remove image"));
      button.hidden = false;
    };
    reader.readAsDataURL(file);
  }
}

// Setting up

async function listModels() {
  try {
    const { data } = await (await call("v1/models")).json();
    const chosen = recall("model", null);
    const chatting = data.filter(({ task }) => task === "completion");
    byId("model").replaceChildren(...chatting.map(({ id }) => new Option(id, id, false, id === chosen)));
    report(null);
  } catch (error) {
    report(error);
  }
}

byId("composer").onsubmit = (event) => {
  event.preventDefault();
  const content = byId("input").value;
  const images = [...byId("attached").querySelectorAll("img")].map(({ src }) => src);
  if (running || !(content.trim() || images.length)) return;
  byId("input").value = "";
  byId("attached").replaceChildren();
  converse(messages.length, { content, images });
};
byId("input").onpaste = (event) => {
  // A spreadsheet's cells are copied as a picture too, but their text is what is meant.
  const { types, files } = event.clipboardData;
  if (!(types.includes("text/plain") && types.includes("text/html"))) attach(files, event);
};
document.ondragover = (event) => {
  if (event.dataTransfer.types.includes("Files")) event.preventDefault();
};
document.ondrop = (event) => attach(event.dataTransfer.files, event);
byId("attach").onclick = () => byId("files").click();
byId("files").onchange = () => {
  attach(byId("files").files);
  byId("files").value = "";
};
sendOnEnter(byId("input"));
byId("stop").onclick = () => running?.controller.abort();
document.onkeydown = (event) => {
  if (event.key === "Escape" && !byId("dialog").open) running?.controller.abort();
};
byId("clear").onclick = async () => {
  await cutTo(0);
  remember("messages", messages);
  byId("input").focus();
};
byId("model").onchange = () => remember("model", byId("model").value);
byId("open-settings").onclick = () => byId("dialog").showModal();
byId("dialog").onclose = () => {
  remember("settings", settings());
  if (settings().key && !byId("model").length) listModels();
};

for (const [name, value] of Object.entries(recall("settings", {}))) {
  byId("settings").elements[name].value = value;
}
messages.forEach(show);
listModels();
