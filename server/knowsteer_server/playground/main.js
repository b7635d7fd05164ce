// Connecting to the server, and what each button does.

import { get, hasKey, useKey } from "./api.js";
import { Chat } from "./chat.js";
import { asCurl, asPython, copy, hideCode } from "./code.js";
import { byId } from "./dom.js";
import { offerExamples } from "./examples.js";
import { search } from "./latents.js";
import { offerMarks } from "./marks.js";
import { Mistake, clearProblem, showProblem } from "./problems.js";
import { Settings } from "./settings.js";

const message = byId("message");
let settings, chat;

async function connect() {
  try {
    const [profile, models] = await Promise.all([get("profile"), get("models")]);
    if (!settings) open(profile, models.data[0].id);
  } catch (error) {
    return fail(error);
  }
  clearProblem();
  byId("login").hidden = true;
  message.focus();
}

function open(profile, model) {
  settings = new Settings(profile, model);
  chat = new Chat(settings);
  offerMarks(profile);
  offerExamples((question) => {
    settings.refresh();
    send(question);
  });
  byId("model").textContent = model;
  for (const id of ["chat", "composer", "settings", "new-chat", "open-settings"]) {
    byId(id).hidden = false;
  }
}

function fail(error) {
  if (error.status !== 401 || hasKey()) showProblem(error);
  if (error.status !== 401) return;
  byId("login").hidden = false;
  byId("key").focus();
}

async function send(question, { again = false } = {}) {
  clearProblem();
  hideCode();
  byId("open-settings").ariaExpanded = false;
  setBusy(true);
  try {
    await chat.ask(question, { again });
  } catch (error) {
    const unsent = error.refused || error instanceof Mistake;
    if (unsent && !again) message.value = [question, message.value].filter(Boolean).join("\n");
    fail(error);
  }
  setBusy(false);
}

function setBusy(busy) {
  byId("send").hidden = byId("again").disabled = busy;
  byId("stop").hidden = !busy;
}

function onSubmit(id, handle) {
  byId(id).onsubmit = (event) => {
    event.preventDefault();
    handle();
  };
}

onSubmit("login", () => {
  useKey(byId("key").value.trim());
  connect();
});
onSubmit("composer", () => {
  const question = message.value.trim();
  if (byId("send").hidden) return;
  if (!question) return showProblem(new Mistake(message, "write something to send."));
  message.value = "";
  send(question);
});
onSubmit("search", () => search((found) => {
  settings.chooseLatent(found);
  byId("source").focus();
}));
message.onkeydown = (event) => {
  if (event.key !== "Enter" || event.shiftKey || event.isComposing) return;
  event.preventDefault();
  byId("composer").requestSubmit();
};
byId("stop").onclick = () => chat.stop();
byId("again").onclick = () => send(chat.last.question, { again: true });
byId("mark").onchange = () => chat.draw();
byId("curl").onclick = () => copy(asCurl(chat.last.answers.at(-1).request));
byId("python").onclick = () => copy(asPython(chat.last.answers.at(-1).request));
byId("new-chat").onclick = () => {
  chat.clear();
  clearProblem();
  byId("open-settings").ariaExpanded = false;
  message.focus();
};
byId("open-settings").onclick = ({ target }) => {
  target.ariaExpanded = target.ariaExpanded !== "true";
};
connect();
